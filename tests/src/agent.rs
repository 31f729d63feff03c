//! Running the built binary on a host.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use aya::programs::links::{FdLink, LinkInfo, PinnedLink};
use nix::sys::signal::Signal;

use crate::host::{Host, Process};
use crate::metrics::{Counts, Metrics};
use crate::traffic::ARRIVAL;
use crate::{EXAMPLE_NODES, EXAMPLE_POLICY, binary, wait_until, write};

/// All that the agent is promised, and so all that it ever gets here.
const CAPABILITIES: [&str; 2] = ["--bounding-set=-all,+net_admin,+bpf,+perfmon", "--inh-caps=-all"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Auto,
    Xdp,
    Tc,
    Nftables,
}

impl Backend {
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Xdp => "xdp",
            Self::Tc => "tc",
            Self::Nftables => "nftables",
        }
    }
}

/// The example policy with more rules, each written as `name: x, from: [y], ports: [z]`.
pub fn policy(rules: &[&str]) -> String {
    rules.iter().fold(EXAMPLE_POLICY.into(), |policy, rule| format!("{policy}    - {{{rule}}}\n"))
}

/// The example policy with egress rules, written in the same way.
pub fn egress_policy(ingress: &[&str], egress: &[&str]) -> String {
    egress.iter().fold(policy(ingress) + "  egress:\n", |policy, rule| format!("{policy}    - {{{rule}}}\n"))
}

/// A policy to put beside the example's. `spec` is written in braces.
pub fn named_policy(name: &str, spec: &str) -> String {
    format!("apiVersion: rolewall.dev/v1alpha1\nkind: RolePolicy\nmetadata: {{name: {name}}}\nspec: {spec}\n")
}

pub fn in_audit_mode(policy: &str) -> String {
    policy.replacen("\nspec:\n", "\nspec:\n  mode: Audit\n", 1)
}

/// `workloads` is written as `name: {namespaces: [x]}, other: {..}`.
pub fn with_workloads(policy: &str, workloads: &str) -> String {
    policy.replacen("\nspec:\n", &format!("\nspec:\n  workloads: {{{workloads}}}\n"), 1)
}

pub fn allowing_lockout(policy: &str, lifeline: &str) -> String {
    policy.replacen("\nspec:\n", &format!("\nspec:\n  allowLockout: [{lifeline}]\n"), 1)
}

/// How to start an agent.
#[derive(Clone)]
pub struct Launch {
    pub host: Host,
    pub backend: Backend,
    pub binary: PathBuf,
    pub policy: PathBuf,
    pub nodes: PathBuf,
    pub pin_dir: PathBuf,
    pub arguments: Vec<String>,
    /// How many seconds the agent's monotonic clock is ahead of the kernel's, in a time namespace.
    pub clock_offset: Option<u32>,
}

impl Host {
    /// With the example's files.
    pub fn agent(&self, backend: Backend) -> Launch {
        let launch = Launch {
            host: self.clone(),
            backend,
            binary: binary(),
            policy: self.folder.join("policy.yaml"),
            nodes: self.folder.join("nodes.yaml"),
            pin_dir: PathBuf::from("/run/bpf").join(self.folder.file_name().unwrap()),
            arguments: Vec::new(),
            clock_offset: None,
        };
        crate::drops::note_guarded(self, &launch.pin_dir);
        launch.with_policy(EXAMPLE_POLICY).with_nodes(EXAMPLE_NODES)
    }
}

impl Launch {
    pub fn with_policy(self, text: &str) -> Self {
        write(&self.policy, text);
        self
    }

    pub fn with_rules(self, rules: &[&str]) -> Self {
        self.with_policy(&policy(rules))
    }

    pub fn with_nodes(self, text: &str) -> Self {
        write(&self.nodes, text);
        self
    }

    /// Gives the agent a file of Pods, Services and Namespaces.
    pub fn with_objects(self, text: &str) -> Self {
        write(&self.objects(), text);
        let flag = format!("--objects={}", self.objects().display());
        self.with_arguments(&[&flag])
    }

    pub fn objects(&self) -> PathBuf {
        self.host.folder.join("objects.yaml")
    }

    pub fn with_arguments(mut self, arguments: &[&str]) -> Self {
        self.arguments.extend(arguments.iter().map(|&argument| argument.into()));
        self
    }

    /// The test can then damage the table, as any program can before Linux 6.9.
    pub fn with_no_table_owner(self) -> Self {
        self.with_arguments(&["--no-table-owner"])
    }

    pub fn spawn(&self) -> Process {
        let paths = [("policy", &self.policy), ("nodes", &self.nodes), ("pin-dir", &self.pin_dir)];
        let mut arguments = vec![format!("--backend={}", self.backend.name())];
        arguments.extend(paths.map(|(flag, path)| format!("--{flag}={}", path.display())));
        arguments.extend_from_slice(&self.arguments);
        self.command("agent", &arguments)
    }

    /// Returns once it is ready.
    #[track_caller]
    pub fn start(&self) -> Agent {
        let mut agent = Agent { process: self.spawn(), launch: self.clone() };
        wait_until("the agent is ready", || agent.process.has_ended() || agent.is_ready());
        assert!(!agent.process.has_ended(), "the agent did not start");
        agent
    }

    pub fn command(&self, command: &str, arguments: &[String]) -> Process {
        crate::drops::note_guarded(&self.host, &self.pin_dir);
        let binary = self.binary.to_str().unwrap();
        let offset = self.clock_offset.map(|seconds| format!("--monotonic={seconds}"));
        // Before Linux 6.2, only a child of `unshare` would be in the new namespace.
        let enter = "--time=/proc/self/ns/time_for_children";
        let in_time_namespace =
            offset.iter().flat_map(|offset| ["unshare", "--time", offset, "nsenter", enter, "setpriv"]);
        let fixed = in_time_namespace.chain(CAPABILITIES).chain([binary, command, "--state-dir=state"]);
        self.host.spawn(fixed.chain(arguments.iter().map(String::as_str)))
    }

    /// Returns what it printed.
    #[track_caller]
    pub fn run(&self, command: &str, arguments: &[String]) -> String {
        let mut process = self.command(command, arguments);
        assert!(process.wait().success(), "{command} failed");
        process.log()
    }

    #[track_caller]
    pub fn uninstall(&self) {
        self.run("uninstall", &[self.pin_flag()]);
    }

    pub fn pin_flag(&self) -> String {
        format!("--pin-dir={}", self.pin_dir.display())
    }

    /// Makes the pinned maps look like those of a release with another layout, which the agent cannot use. The
    /// programs in the kernel go on using them. The counters have had one layout in every release.
    pub fn age_layout(&self) {
        for pin in std::fs::read_dir(&self.pin_dir).into_iter().flatten().map(|pin| pin.unwrap().path()) {
            let is_aged = |stem: &&str| !stem.ends_with("_counters") && !stem.ends_with("_slots");
            if let Some(stem) = pin.to_str().unwrap().strip_suffix("_v1").filter(is_aged) {
                std::fs::rename(&pin, format!("{stem}_v0")).unwrap();
            }
        }
    }
}

pub struct Agent {
    pub launch: Launch,
    pub process: Process,
}

impl Agent {
    pub fn get(&self, path: &str) -> Option<(u16, String)> {
        self.launch.host.http_get(crate::AGENT_PORT, path)
    }

    pub fn is_ready(&self) -> bool {
        self.get("/readyz").is_some_and(|(status, _)| status == 200)
    }

    #[track_caller]
    pub fn metrics(&self) -> Metrics {
        let (status, body) = self.get("/metrics").expect("the agent serves metrics");
        assert_eq!(status, 200, "{body}");
        Metrics::parse(&body)
    }

    pub fn counts(&self) -> Counts {
        self.metrics().counts()
    }

    /// The last packet may still be on its way.
    #[track_caller]
    pub fn assert_counts(&self, expected: &Counts, context: &str) {
        let started = Instant::now();
        while self.counts() != *expected && started.elapsed() < ARRIVAL {
            std::thread::sleep(Duration::from_millis(20));
        }
        assert_eq!(self.counts(), *expected, "{context}");
    }

    #[track_caller]
    pub fn assert_drops(&self, expected: &[(&str, u64)]) {
        assert_eq!(self.counts().drops(), expected);
    }

    pub fn status(&self) -> serde_json::Value {
        serde_json::from_str(&self.launch.run("status", &["--output=json".into()])).unwrap()
    }

    /// The link that it has pinned to `hook` of an interface: `xdp`, `in` or `out`.
    pub fn pinned_link(&self, interface: &str, hook: &str) -> Option<LinkInfo> {
        let name = format!("rolewall_link_{}_{hook}", self.launch.host.index(interface));
        FdLink::from(PinnedLink::from_pin(self.launch.pin_dir.join(name)).ok()?).info().ok()
    }

    /// The id of its tc ingress program, under tcx or clsact.
    pub fn tc_program(&self, interface: &str) -> u32 {
        self.pinned_link(interface, "in").map(|link| link.program_id()).unwrap_or_else(|| {
            let filters = self.launch.host.sh(&format!("tc filter show dev {interface} ingress"));
            filters
                .split(" id ")
                .nth(1)
                .and_then(|rest| rest.split(' ').next()?.parse().ok())
                .expect(&filters)
        })
    }

    /// The backend on `link`, and the reason for it.
    pub fn placement(&self, link: &str) -> Option<(String, String)> {
        let status = self.status();
        let found = status["interfaces"].as_array()?.iter().find(|interface| interface["name"] == link)?;
        Some((found["backend"].as_str()?.into(), found["reason"].as_str()?.into()))
    }

    #[track_caller]
    pub fn wait_for_backend(&self, link: &str, backend: Backend) {
        let series =
            format!("rolewall_interface_info{{interface=\"{link}\",backend=\"{}\"}}", backend.name());
        wait_until(&series, || self.metrics().0.contains_key(&series));
    }

    /// Makes a change, and returns once the agent has applied what came of it.
    #[track_caller]
    pub fn after<T>(&self, change: impl FnOnce() -> T) -> T {
        let applies = || self.metrics().get("rolewall_applies_total");
        let before = applies();
        let result = change();
        wait_until("the agent applies a change", || applies() > before && self.is_ready());
        result
    }

    /// Returns once a change to the policy's files is in force.
    #[track_caller]
    pub fn after_revising(&self, change: impl FnOnce()) {
        let revision =
            || self.metrics().0.into_keys().find(|series| series.starts_with("rolewall_revision_info"));
        let before = revision();
        change();
        wait_until("the new policy is in force", || revision() != before);
    }

    #[track_caller]
    pub fn set_policy(&self, text: &str) {
        self.after_revising(|| write(&self.launch.policy, text));
    }

    #[track_caller]
    pub fn set_objects(&self, text: &str) {
        self.after(|| write(&self.launch.objects(), text));
    }

    pub fn stop(mut self, signal: Signal) -> Launch {
        self.process.signal(signal);
        let status = self.process.wait();
        assert!(signal == Signal::SIGKILL || status.success(), "{signal} gave {status}");
        self.launch
    }

    pub fn kill(self) -> Launch {
        self.stop(Signal::SIGKILL)
    }
}
