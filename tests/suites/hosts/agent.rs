//! The .deb's agent in a VM, run as its operator would.

use rolewall_lab::vm::{LINK, Vm};
use rolewall_lab::*;
use serde_json::Value;

pub const POLICY_FILE: &str = "/etc/rolewall/policies/cluster.yaml";

#[derive(Clone, Copy)]
pub struct Service<'a>(pub &'a Vm);

impl<'a> Service<'a> {
    /// It is not started yet.
    pub fn install(vm: &'a Vm) -> Self {
        vm.sh(&format!("dpkg --install {}", vm.share(&artifact("LAB_DEB"))));
        Self(vm)
    }

    /// Starts it, or starts it anew, and returns once it serves.
    pub fn restart(self, backend: Backend) {
        let setting = match backend {
            Backend::Auto => String::new(),
            named => format!("ROLEWALL_BACKEND={}\n", named.name()),
        };
        self.0.write("/etc/default/rolewall", &setting);
        self.0.sh("systemctl restart rolewall");
        wait_until("the agent serves", || self.get("/healthz").is_some());
    }

    /// The same, and returns once it enforces.
    pub fn enforce_with(self, backend: Backend) {
        self.restart(backend);
        self.wait_until_ready();
    }

    pub fn wait_until_ready(self) {
        wait_until("the agent is ready", || self.is_ready());
    }

    pub fn is_ready(self) -> bool {
        self.get("/readyz").is_some_and(|(status, _)| status == 200)
    }

    /// Returns once it is in force.
    pub fn set_policy(self, text: &str) {
        let before = self.revision();
        self.0.write(POLICY_FILE, text);
        wait_until("the new policy is in force", || self.revision() != before);
    }

    pub fn revision(self) -> Option<String> {
        self.metrics().0.into_keys().find(|series| series.starts_with("rolewall_revision_info"))
    }

    pub fn get(self, path: &str) -> Option<(u16, String)> {
        let request =
            format!(r"exec 3<>/dev/tcp/127.0.0.1/9790; printf 'GET {path} HTTP/1.0\r\n\r\n' >&3; cat <&3");
        let response = self.0.try_sh(&request).ok()?;
        let (head, body) = response.split_once("\r\n\r\n").unwrap_or((&response, ""));
        Some((head.split(' ').nth(1)?.parse().ok()?, body.into()))
    }

    #[track_caller]
    pub fn metrics(self) -> Metrics {
        Metrics::parse(&self.get("/metrics").expect("the agent serves metrics").1)
    }

    pub fn counts(self) -> Counts {
        self.metrics().counts()
    }

    pub fn status(self) -> Value {
        // It fails if all is not well, and reports all the same.
        let report = self.0.sh("rolewall status --output=json || true");
        serde_json::from_str(&report).expect(&report)
    }

    /// The NIC's backend, and the reason for it.
    pub fn placement(self) -> (String, String) {
        let status = self.status();
        let mut links = status["interfaces"].as_array().into_iter().flatten();
        let link = links.find(|link| link["name"] == LINK).unwrap_or_else(|| panic!("no {LINK} in {status}"));
        (link["backend"].as_str().unwrap().into(), link["reason"].as_str().unwrap().into())
    }

    pub fn roles(self) -> Vec<String> {
        let status = self.status();
        let held = status["roles"].as_array().unwrap().iter().filter(|role| role["held"] == true);
        held.map(|role| role["name"].as_str().unwrap().into()).collect()
    }

    pub fn log(self) -> String {
        self.0.sh("journalctl --sync; journalctl --boot --output=cat --unit=rolewall")
    }
}
