//! The commands that need no kernel, and rolewall among other programs.

mod bare_keys;
mod boot_unit;
mod chart;
mod check;
mod confinement;
mod diff;
mod etcd_restore;
mod explain;
mod import;
mod init;
mod install;
mod lifelines;
mod limits;
mod matrix;
mod packages;
mod pods;
mod prometheus;
mod reach;
mod roll_out;
mod rule_fields;
mod schema;
mod suggest;
mod suggest_on_a_node;
mod terminal;
mod warnings;
mod watches;

use std::path::PathBuf;
use std::process::Command;

use rolewall_lab::kubernetes::repository;
use rolewall_lab::{EXAMPLE_NODES, EXAMPLE_POLICY, Lab, binary, write};

/// A folder with the example's files, in which commands run with no capabilities.
struct Desk(PathBuf);

struct Outcome {
    status: i32,
    out: String,
    err: String,
}

impl Desk {
    fn new() -> Self {
        let desk = Self(Lab::new().switch.folder);
        desk.write("policy.yaml", EXAMPLE_POLICY);
        desk.write("nodes.yaml", EXAMPLE_NODES);
        desk
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        write(&self.0.join(name), bytes);
    }

    fn run(&self, arguments: &str) -> Outcome {
        let mut command = Command::new("setpriv");
        command.args(["--bounding-set=-all", "--inh-caps=-all"]).arg(binary()).args(arguments.split(' '));
        self.outcome_of(&mut command)
    }

    fn outcome_of(&self, command: &mut Command) -> Outcome {
        let output = command.current_dir(&self.0).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Outcome { status: output.status.code().unwrap(), out: text(output.stdout), err: text(output.stderr) }
    }

    /// Runs a script, in which `$ROLEWALL` is the binary and `$REPOSITORY` the repository.
    fn sh(&self, script: &str) -> Outcome {
        let mut command = Command::new("sh");
        command.args(["-ec", script]).env("ROLEWALL", binary()).env("REPOSITORY", repository());
        self.outcome_of(command.env("HOME", &self.0).env("KUBECONFIG", "/dev/null"))
    }

    /// The one object in a file, as kubectl reads it.
    #[track_caller]
    fn as_kubectl_reads(&self, file: &str) -> serde_json::Value {
        let Outcome { out, err, .. } =
            self.sh(&format!("kubectl patch --local -f {file} --type merge -p {{}} -o json"));
        serde_json::from_str(&out).expect(&err)
    }

    #[track_caller]
    fn json(&self, arguments: &str) -> serde_json::Value {
        let Outcome { out, err, .. } = self.run(&format!("{arguments} --output json"));
        serde_json::from_str(&out).expect(&err)
    }
}
