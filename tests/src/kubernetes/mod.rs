//! A real cluster in the lab: the example's controller and worker, with kubelets and containerd.

mod node;
mod pki;

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

pub use self::node::Node;
pub use self::pki::Pki;
use crate::{CONTROLLER, Host, Lab, Process, WORKER, wait_until, write};

pub const BUSYBOX: &str = "localhost/busybox:test";
pub const SERVICE_RANGE: &str = "10.96.0.0/16";

pub struct Cluster {
    pub controller: Node,
    pub worker: Node,
    api_server: Option<Process>,
    _control_plane: Vec<Process>,
    pub pki: Pki,
    pub lab: Lab,
}

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

impl Cluster {
    /// It has no CNI and no kube-proxy yet. The worker has no bpffs, no systemd, a read-only /etc and private mounts.
    pub fn start() -> Self {
        let lab = Lab::new();
        let [controller, worker] =
            [("controller-a", CONTROLLER), ("worker-a", WORKER)].map(|(name, at)| lab.machine(name, at));
        let pki = Pki::new(&controller);
        let spawn = |command: String| controller.spawn(command.split_whitespace());
        let etcd = start_etcd(&controller);
        let api_server = start_api_server(&controller);
        let common = "--kubeconfig=admin.kubeconfig --leader-elect=false --secure-port=0";
        let manager = spawn(format!(
            "kube-controller-manager {common} --root-ca-file=ca.crt --flex-volume-plugin-dir=plugins
             --controllers=daemonset,deployment,replicaset,job,endpointslice,garbagecollector,namespace,serviceaccount,root-ca-cert-publisher,nodelifecycle"
        ));
        let control_plane = vec![etcd, manager, spawn(format!("kube-scheduler {common}"))];

        let cluster = Self {
            controller: Node::start(controller.clone(), &pki, 0, "iptables", "usual"),
            worker: Node::start(worker, &pki, 1, "nftables", "minimal"),
            api_server: Some(api_server),
            _control_plane: control_plane,
            pki,
            lab,
        };
        for node in cluster.nodes() {
            let name = &node.host.name;
            wait_until("the kubelets have registered", || {
                cluster.try_run(&format!("kubectl get node {name}")).is_ok()
            });
            cluster.run(&format!("kubectl patch node {name} -p '{{\"spec\": {{\"podCIDRs\": [\"{0}\"], \"podCIDR\": \"{0}\"}}}}'", node.pod_cidr()));
        }
        cluster.run("kubectl label node controller-a node-role.kubernetes.io/control-plane=");
        wait_until("pods can be made", || cluster.try_run("kubectl get serviceaccount default").is_ok());
        let quota = json!({
            "apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "critical", "namespace": "kube-system"},
            "spec": {"scopeSelector": {"matchExpressions": [critical_classes()]}},
        });
        cluster.apply(&quota.to_string());
        cluster
    }

    pub fn nodes(&self) -> [&Node; 2] {
        [&self.controller, &self.worker]
    }

    /// Runs a script on the controller, as the cluster's administrator, in the repository.
    pub fn try_run(&self, script: &str) -> Result<String, String> {
        run_as_admin(&self.controller.host, repository(), script)
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        output_of(script, self.try_run(script))
    }

    #[track_caller]
    pub fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.run(&format!("kubectl get {what} -o json"))).unwrap()
    }

    /// What `rolewall status` prints in the agent's pod on `node`.
    #[track_caller]
    pub fn status(&self, node: &Node) -> String {
        self.run(&format!(
            "pod=$(kubectl -n kube-system get pods -l app.kubernetes.io/component=agent --field-selector spec.nodeName={} -o name)
             kubectl -n kube-system exec $pod -- rolewall status",
            node.host.name
        ))
    }

    pub fn try_apply(&self, manifest: &str) -> Result<String, String> {
        let file = self.controller.host.folder.join("manifest.yaml");
        write(&file, manifest);
        self.try_run(&format!("kubectl apply -f {}", file.display()))
    }

    #[track_caller]
    pub fn apply(&self, manifest: &str) {
        self.try_apply(manifest).unwrap();
    }

    pub fn without_api_server(&mut self, during: impl FnOnce(&Self)) {
        self.api_server = None;
        during(self);
        self.api_server = Some(start_api_server(&self.controller.host));
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let state = self.try_run(
"kubectl --request-timeout=5s get pods,nodes,events -A
                 kubectl --request-timeout=5s get rolepolicies,nodestatuses -o wide
                 kubectl --request-timeout=5s -n kube-system logs -l app.kubernetes.io/name=rolewall --prefix",
);
            eprintln!("{}", state.unwrap_or_else(|error| error));
        }
    }
}

/// Runs a script in `folder` on a host that has the administrator's kubeconfig. A failure holds all that it printed.
pub fn run_as_admin(host: &Host, folder: &Path, script: &str) -> Result<String, String> {
    let mut command = Command::new("sh");
    command.args(["-ec", script]).current_dir(folder);
    command.env("KUBECONFIG", host.folder.join("admin.kubeconfig")).env("HOME", &host.folder);
    let output = host.enter(|| command.output()).unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() {
        Ok(text(&output.stdout))
    } else {
        Err(text(&output.stdout) + &text(&output.stderr))
    }
}

/// What a script that must succeed has printed.
#[track_caller]
pub fn output_of(script: &str, result: Result<String, String>) -> String {
    match result {
        Ok(output) => output,
        Err(error) => panic!("{script}\n{error}"),
    }
}

pub fn start_etcd(controller: &Host) -> Process {
    let own = CONTROLLER[0];
    let command = format!(
        "etcd --data-dir=etcd --unsafe-no-fsync --listen-client-urls=http://{own}:2379 --advertise-client-urls=http://{own}:2379"
    );
    controller.spawn(command.split_whitespace())
}

pub fn start_api_server(controller: &Host) -> Process {
    let own = CONTROLLER[0];
    write(&controller.folder.join("admission.json"), admission().to_string());
    let command = format!(
        "kube-apiserver --etcd-servers=http://{own}:2379 --advertise-address={own} --service-cluster-ip-range={SERVICE_RANGE}
         --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction --client-ca-file=ca.crt
         --admission-control-config-file=admission.json
         --tls-cert-file=api.crt --tls-private-key-file=api.key --kubelet-client-certificate=admin.crt
         --kubelet-client-key=admin.key --kubelet-preferred-address-types=InternalIP --service-account-issuer=https://lab
         --service-account-key-file=api.crt --service-account-signing-key-file=api.key"
    );
    let process = controller.spawn(command.split_whitespace());
    let is_ready = "HOME=. kubectl --kubeconfig admin.kubeconfig get --raw /readyz || true";
    wait_until("the API server is ready", || controller.sh(is_ready) == "ok");
    process
}

/// As on GKE, a pod of a critical priority class needs a quota that names the class.
fn admission() -> Value {
    let version = "apiserver.config.k8s.io/v1";
    let limited = [json!({"resource": "pods", "matchScopes": [critical_classes()]})];
    let quota =
        json!({"apiVersion": version, "kind": "ResourceQuotaConfiguration", "limitedResources": limited});
    json!({"apiVersion": version, "kind": "AdmissionConfiguration", "plugins": [{"name": "ResourceQuota", "configuration": quota}]})
}

fn critical_classes() -> Value {
    json!({"scopeName": "PriorityClass", "operator": "In", "values": ["system-node-critical", "system-cluster-critical"]})
}
