//! An operator's machine, which has only kubectl, Helm, the plugin and a kubeconfig.

use std::os::unix::fs::symlink;

use rolewall_lab::kubernetes::{output_of, repository, run_as_admin};
use rolewall_lab::{Host, binary};
use serde_json::Value;

use crate::Site;

pub struct Laptop<'a>(pub &'a Host);

impl Site {
    pub fn laptop(&self) -> Laptop<'_> {
        let folder = &self.office.folder;
        if !folder.join("deploy").exists() {
            self.cluster.pki.hand_out("admin", &self.office);
            symlink(repository().join("deploy"), folder.join("deploy")).unwrap();
            // Only a thorough run builds the plugin. `rolewall` has the same commands.
            let plugin = Some(binary().with_file_name("kubectl-rolewall")).filter(|plugin| plugin.exists());
            symlink(plugin.unwrap_or(binary()), folder.join("kubectl-rolewall")).unwrap();
        }
        Laptop(&self.office)
    }
}

impl Laptop<'_> {
    pub fn try_run(&self, script: &str) -> Result<String, String> {
        run_as_admin(self.0, &self.0.folder, &format!("PATH=$PWD:$PATH\n{script}"))
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        output_of(script, self.try_run(script))
    }

    /// Runs a script that must fail, and must say each of `expected`.
    #[track_caller]
    pub fn assert_fails(&self, script: &str, expected: &[&str]) {
        let said = self.try_run(script).expect_err(script);
        eprintln!("$ {script}\n{said}");
        assert!(expected.iter().all(|text| said.contains(text)), "{script} did not say {expected:?}");
    }

    #[track_caller]
    pub fn json(&self, command: &str) -> Value {
        serde_json::from_str(&self.run(&format!("kubectl rolewall {command} --output json"))).unwrap()
    }

    #[track_caller]
    pub fn wait_until_in_force(&self, policy: &str) {
        self.run(&format!("kubectl wait --for condition=InForce --timeout 30s rolepolicy/{policy}"));
    }
}
