apiVersion: v2
name: rolewall
description: Cloud security groups for Kubernetes nodes on bare metal
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.29.0-0"
