apiVersion: v2
name: rolewall
description: Cloud security groups for Kubernetes nodes on bare metal
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
