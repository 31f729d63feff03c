//! Namespaces, the links between them, and programs inside them.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Once, Weak};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::{Addresses, wait_until, write};

pub struct Lab {
    /// Holds the bridge that joins the hosts.
    pub switch: Host,
}

impl Lab {
    /// Moves this thread into namespaces of its own for good, so that no slip can reach the
    /// machine's network. `/run` becomes empty and private, with a bpffs at `/run/bpf`.
    #[expect(clippy::new_without_default, reason = "it changes the calling thread")]
    pub fn new() -> Self {
        // With shared descriptors, another test's child could hold one of our sockets open.
        let private = CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_FILES;
        unshare(private).expect("the lab needs root");
        let mount =
            |kind: Option<&str>, at: &str, flags| mount(kind, at, kind, flags, None::<&str>).expect(at);
        mount(None, "/", MsFlags::MS_REC | MsFlags::MS_PRIVATE);
        mount(Some("tmpfs"), "/run", MsFlags::empty());
        fs::create_dir("/run/bpf").unwrap();
        mount(Some("bpf"), "/run/bpf", MsFlags::empty());
        // Whatever a peer of ours pins in the usual place must not outlive the lab either.
        mount(Some("bpf"), "/sys/fs/bpf", MsFlags::empty());
        // `uninstall` looks there.
        if Path::new("/etc/systemd/system").exists() {
            mount(Some("tmpfs"), "/etc/systemd/system", MsFlags::empty());
        }

        let switch = Host::new("switch");
        switch.set("ipv6/conf/default/disable_ipv6", "1");
        switch.sh("ip link add switch up type bridge mcast_snooping 0");
        Self { switch }
    }

    /// A host with no links.
    pub fn bare_host(&self, name: &str) -> Host {
        Host::new(name)
    }

    /// A host whose `eth0` is on the switch.
    pub fn host(&self, name: &str, addresses: &[&str]) -> Host {
        let host = Host::new(name);
        self.plug(&host, "eth0");
        host.address("eth0", addresses);
        host
    }

    /// Returns the name of the switch's end.
    pub fn plug(&self, host: &Host, link: &str) -> String {
        let port = unique("port");
        self.switch.cable(&port, host, link);
        self.switch.sh(&format!("ip link set {port} master switch"));
        port
    }
}

fn unique(stem: &str) -> String {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    format!("{stem}{}", COUNT.fetch_add(1, Ordering::Relaxed))
}

#[derive(Clone)]
pub struct Host {
    pub name: String,
    /// For its files.
    pub folder: PathBuf,
    namespace: Arc<File>,
    pub(crate) has_dead_end: Arc<Once>,
}

/// A host that is not kept from being deleted.
#[derive(Clone)]
pub(crate) struct WeakHost(Weak<File>);

impl WeakHost {
    pub fn is(&self, host: &Host) -> bool {
        self.0.ptr_eq(&Arc::downgrade(&host.namespace))
    }

    pub fn upgrade(&self) -> Option<Host> {
        let namespace = self.0.upgrade()?;
        Some(Host {
            name: "a guarded host".into(),
            folder: "/".into(),
            namespace,
            has_dead_end: Once::new().into(),
        })
    }
}

/// Takes the thread back to a namespace when dropped.
struct Visit(File);

impl Visit {
    fn start() -> Self {
        Self(current_namespace())
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
    }
}

fn current_namespace() -> File {
    File::open("/proc/thread-self/ns/net").unwrap()
}

impl Host {
    fn new(name: &str) -> Self {
        let _visit = Visit::start();
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        let folder = Path::new("/run").join(unique(name));
        fs::create_dir(&folder).unwrap();
        let host = Self {
            name: name.into(),
            folder,
            namespace: Arc::new(current_namespace()),
            has_dead_end: Once::new().into(),
        };
        // A new namespace copies the machine's IPv4 settings.
        for setting in ["ip_forward", "conf/all/rp_filter", "conf/default/rp_filter"] {
            host.set(&format!("ipv4/{setting}"), "0");
        }
        host.set("ipv6/conf/default/accept_dad", "0");
        if Path::new("/proc/sys/net/bridge").exists() {
            host.set_bridge_netfilter(false);
        }
        host.sh("ip link set lo up");
        host
    }

    pub(crate) fn downgrade(&self) -> WeakHost {
        WeakHost(Arc::downgrade(&self.namespace))
    }

    /// Sockets and processes that `action` makes belong to this host.
    pub fn enter<T>(&self, action: impl FnOnce() -> T) -> T {
        let _visit = Visit::start();
        setns(&self.namespace, CloneFlags::CLONE_NEWNET).unwrap();
        action()
    }

    /// What `ip link set netns` takes.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", nix::unistd::gettid(), self.namespace.as_raw_fd())
    }

    /// Runs a script that must succeed, and returns what it printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let output = self
            .enter(|| Command::new("sh").args(["-ec", script]).current_dir(&self.folder).output())
            .unwrap();
        assert!(
            output.status.success(),
            "{}: {script}\n{}",
            self.name,
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8_lossy(&output.stdout).into()
    }

    #[track_caller]
    pub fn nft(&self, rules: &str) {
        write(&self.folder.join("rules.nft"), format!("{rules}\n"));
        self.sh("nft -f ./rules.nft");
    }

    /// Sets a sysctl under `net`, each of which this namespace has its own copy of.
    pub fn set(&self, setting: &str, value: &str) {
        self.enter(|| write(&Path::new("/proc/sys/net").join(setting), value));
    }

    pub fn set_bridge_netfilter(&self, is_on: bool) {
        for table in ["iptables", "ip6tables"] {
            self.set(&format!("bridge/bridge-nf-call-{table}"), if is_on { "1" } else { "0" });
        }
    }

    pub fn forget_neighbours(&self) {
        self.sh("ip neighbour flush all");
    }

    /// Gives it a default route in each family.
    pub fn route_through(&self, [ipv4, ipv6]: Addresses) {
        self.sh(&format!("ip route add default via {ipv4}; ip route add default via {ipv6}"));
    }

    pub fn forward(&self) {
        self.set("ipv4/ip_forward", "1");
        self.set("ipv6/conf/all/forwarding", "1");
    }

    /// Joins two hosts by a veth pair.
    pub fn cable(&self, link: &str, other: &Self, other_link: &str) {
        self.sh(&format!(
            "ip link add {link} type veth peer {other_link} netns {}; ip link set {link} up",
            other.path()
        ));
        other.sh(&format!("ip link set {other_link} up"));
    }

    pub fn address(&self, link: &str, addresses: &[&str]) {
        let add = addresses.iter().map(|address| format!("ip address add {address} dev {link}\n"));
        self.sh(&add.collect::<String>());
        // Even with duplicate detection off, an IPv6 address waits for its link to be seen as up.
        wait_until("the addresses are usable", || {
            addresses.is_empty() || self.sh(&format!("ip address show dev {link} tentative")).is_empty()
        });
    }

    pub fn link(&self, name: &str) -> serde_json::Value {
        serde_json::from_str::<serde_json::Value>(&self.sh(&format!("ip -j -d link show {name}"))).unwrap()[0]
            .take()
    }

    pub fn index(&self, link: &str) -> u32 {
        self.enter(|| nix::net::if_::if_nametoindex(link)).unwrap()
    }

    pub fn mac(&self, link: &str) -> [u8; 6] {
        self.link_address(link).addr().unwrap()
    }

    pub(crate) fn link_address(&self, link: &str) -> nix::sys::socket::LinkAddr {
        let mut addresses =
            self.enter(nix::ifaddrs::getifaddrs).unwrap().filter(|a| a.interface_name == link);
        addresses.find_map(|found| found.address?.as_link_addr().copied()).expect(link)
    }

    /// Starts a program that dies with this thread. `setpriv` reads `arguments` first.
    pub fn spawn<S: AsRef<OsStr>>(&self, arguments: impl IntoIterator<Item = S>) -> Process {
        let log = self.folder.join(unique("log"));
        let file = File::create(&log).unwrap();
        let mut command = Command::new("setpriv");
        command.arg("--pdeathsig=KILL").args(arguments).current_dir(&self.folder);
        command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file);
        Process { child: self.enter(|| command.spawn()).expect("setpriv runs"), log }
    }
}

/// Killed when dropped.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into()
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.id() as i32), signal).unwrap();
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_until("the program ends", || self.has_ended());
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let last: Vec<_> = log.lines().rev().take(30).collect();
            eprintln!("--- {:?}", self.log);
            last.iter().rev().for_each(|line| eprintln!("{line}"));
        }
    }
}
