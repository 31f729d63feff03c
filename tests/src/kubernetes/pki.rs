//! One certificate authority for the whole cluster, in the controller's folder.

use serde_json::json;

use crate::{CONTROLLER, Host, write};

const NEW_CERTIFICATE: &str = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2";

pub struct Pki(Host);

impl Pki {
    pub fn new(controller: &Host) -> Self {
        controller.sh(&format!("{NEW_CERTIFICATE} -subj /CN=lab -keyout ca.key -out ca.crt"));
        let pki = Self(controller.clone());
        // The Service's address and name, and the node's address.
        pki.issue("api", "/CN=api", &format!("IP:10.96.0.1,DNS:kubernetes.default.svc,IP:{}", CONTROLLER[0]));
        pki.issue("admin", "/O=system:masters/CN=admin", "DNS:admin");
        pki.hand_out("admin", controller);
        pki
    }

    pub fn issue(&self, name: &str, subject: &str, names: &str) {
        self.0.sh(&format!(
            "{NEW_CERTIFICATE} -CA ca.crt -CAkey ca.key -subj {subject} -keyout {name}.key -out {name}.crt \
             -addext basicConstraints=critical,CA:FALSE -addext subjectAltName={names}"
        ));
    }

    /// Puts `NAME.kubeconfig` in a host's folder, with the files that it names.
    pub fn hand_out(&self, name: &str, to: &Host) {
        let (certificate, key) = (format!("{name}.crt"), format!("{name}.key"));
        for file in ["ca.crt", &certificate, &key] {
            write(&to.folder.join(file), std::fs::read(self.0.folder.join(file)).unwrap());
        }
        let server = format!("https://{}:6443", CONTROLLER[0]);
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": {"server": server, "certificate-authority": "ca.crt"}}],
            "users": [{"name": name, "user": {"client-certificate": certificate, "client-key": key}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": name}}],
            "current-context": "lab",
        });
        write(&to.folder.join(format!("{name}.kubeconfig")), config.to_string());
    }
}
