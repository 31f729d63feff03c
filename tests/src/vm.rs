//! A host with a kernel, drivers and a systemd of its own: Debian under QEMU, on the lab's switch.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};

use crate::{Addresses, Host, Lab, Process, artifact, wait_until, write};

/// What udev calls the NIC, after its slot.
pub const LINK: &str = "enp0s3";
pub const MAC: &str = "52:54:00:00:00:01";
/// The switch's end of the NIC.
pub const TAP: &str = "tap0";
/// For a boot or a script, on an emulated processor of a busy machine.
const TIME_LIMIT: Duration = Duration::from_secs(240);

/// These only save time. At fixed addresses, QEMU need not translate a program again each time that it runs.
const KERNEL_OPTIONS: &str = "\
    console=ttyS0 quiet mitigations=off init_on_alloc=0 nokaslr norandmaps cryptomgr.notests \
    modprobe.blacklist=button,evdev,kvm_amd,lpc_ich,pcspkr \
    systemd.mask=getty.target systemd.mask=systemd-logind.service systemd.mask=timers.target";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nic {
    Igb,
    Virtio,
}

/// Its disk is thrown away when it is dropped.
pub struct Vm {
    pub addresses: Addresses,
    /// The VM can read this host's folder, as `/lab`.
    pub switch: Host,
    shell: UnixStream,
    qemu: Process,
}

impl Lab {
    /// Returns once it has booted. A lab has room for one.
    pub fn vm(&self, name: &str, addresses: Addresses, nic: Nic) -> Vm {
        let switch = self.switch.clone();
        switch.sh(&format!("ip tuntap add {TAP} mode tap; ip link set {TAP} up master switch"));
        let [ipv4, ipv6] = addresses;
        let interfaces = format!(
            "allow-hotplug {LINK}
             iface {LINK} inet static
                 address {ipv4}/16
             iface {LINK} inet6 static
                 address {ipv6}/64
                 dad-attempts 0
                 pre-up echo 0 > /proc/sys/net/ipv6/conf/{LINK}/accept_dad\n"
        );
        write(&switch.folder.join("interfaces"), interfaces);

        let qemu = switch.spawn(qemu_command(name, nic));
        let vm = Vm { addresses, shell: connect(&switch.folder.join("shell")), switch, qemu };
        vm.wait_for_boot();
        vm
    }
}

/// The command that runs a program which is unpacked, and not installed, with its own libraries.
pub fn unpacked(program: &str) -> String {
    let root = artifact("LAB_UNPACKED").display().to_string();
    let (lib, usr_lib) = (format!("{root}/lib/x86_64-linux-gnu"), format!("{root}/usr/lib/x86_64-linux-gnu"));
    format!("{lib}/ld-linux-x86-64.so.2 --library-path {lib}:{usr_lib} {root}/{program}")
}

fn qemu_command(name: &str, nic: Nic) -> Vec<String> {
    let [root, kernel, disk] =
        ["LAB_UNPACKED", "LAB_LINUX", "LAB_DISK"].map(|variable| artifact(variable).display().to_string());
    let qemu = unpacked("usr/bin/qemu-system-x86_64");
    let model = match nic {
        Nic::Igb => "igb",
        Nic::Virtio => "virtio-net-pci",
    };
    let command = format!(
        "env QEMU_MODULE_DIR={root}/usr/lib/x86_64-linux-gnu/qemu TMPDIR=/run
         {qemu} -L {root}/usr/share/qemu -L {root}/usr/share/seabios
         -machine q35,i8042=off,sata=off,smbus=off -accel tcg -m 1G -nodefaults -no-user-config -display none
         -serial stdio -qmp unix:qmp,server=on,wait=off
         -netdev tap,id=cable,ifname={TAP},script=no,downscript=no
         -device {model},id=nic,netdev=cable,addr=3,mac={MAC},romfile=
         -drive file={disk},format=raw,if=virtio,snapshot=on
         -virtfs local,mount_tag=lab,path=.,security_model=none,readonly=on
         -virtfs local,mount_tag=modules,path={kernel}/modules/,security_model=none,readonly=on
         -chardev socket,id=shell,path=shell,server=on
         -device virtio-serial -device virtserialport,chardev=shell,name=lab
         -device virtio-rng
         -kernel {kernel}/vmlinuz -initrd {kernel}/initramfs -append"
    );
    let options = format!("{KERNEL_OPTIONS} systemd.hostname={name}");
    command.split_whitespace().map(String::from).chain([options]).collect()
}

fn connect(socket: &Path) -> UnixStream {
    let mut stream = None;
    wait_until("QEMU listens", || {
        stream = UnixStream::connect(socket).ok();
        stream.is_some()
    });
    let stream = stream.unwrap();
    stream.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    stream
}

impl Vm {
    /// Runs a script as root. It must succeed. Returns what it printed, errors included, trimmed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        match self.try_sh(script) {
            Ok(output) => output,
            Err(output) => panic!("in the VM: {script}\n{output}"),
        }
    }

    pub fn try_sh(&self, script: &str) -> Result<String, String> {
        write!(&self.shell, "{script}\0").map_err(|error| error.to_string())?;
        self.answer()
    }

    fn answer(&self) -> Result<String, String> {
        // Nothing follows an answer, so the reader takes no more than that.
        let mut fields = BufReader::new(&self.shell).split(0);
        let mut field = || match fields.next() {
            Some(Ok(bytes)) => Ok(String::from_utf8_lossy(&bytes).trim().to_owned()),
            Some(Err(error)) => Err(format!("the VM does not answer: {error}")),
            None => Err(format!("QEMU has ended: {}", self.qemu.log())),
        };
        let (output, status) = (field()?, field()?);
        if status == "0" { Ok(output) } else { Err(output) }
    }

    fn wait_for_boot(&self) {
        assert_eq!(self.answer().unwrap(), "booted");
        wait_until("the VM has its addresses", || {
            self.sh(&format!("ip address show dev {LINK} -tentative")).contains(self.addresses[1])
        });
    }

    /// Shuts down cleanly, and returns once it has booted again.
    pub fn reboot(&self) {
        // The shell must outlive its answer.
        self.sh("systemd-run --on-active=1 --timer-property=AccuracySec=1ms systemctl reboot");
        self.wait_for_boot();
    }

    #[track_caller]
    pub fn write(&self, path: &str, text: &str) {
        let quoted = text.replace('\'', r"'\''");
        self.sh(&format!("path={path}; mkdir -p ${{path%/*}}; printf %s '{quoted}' > $path"));
    }

    /// Returns the path at which the VM finds a copy of a file of this machine.
    pub fn share(&self, file: &Path) -> String {
        let name = file.file_name().unwrap();
        std::fs::copy(file, self.switch.folder.join(name)).unwrap();
        PathBuf::from("/lab").join(name).display().to_string()
    }

    /// Pulls the NIC's cable out, or puts it back.
    pub fn set_link(&self, is_up: bool) {
        let monitor = connect(&self.switch.folder.join("qmp"));
        let messages = BufReader::new(&monitor).lines();
        let messages = messages.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
        let mut answers = messages.filter(|message| message.get("QMP").or(message.get("event")).is_none());
        for command in [
            json!({"execute": "qmp_capabilities"}),
            json!({"execute": "set_link", "arguments": {"name": "nic", "up": is_up}}),
        ] {
            writeln!(&monitor, "{command}").unwrap();
            assert_eq!(answers.next(), Some(json!({"return": {}})));
        }
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = self.shell.set_read_timeout(Some(Duration::from_secs(30)));
            let journal = self.try_sh("journalctl --no-pager --output=short-monotonic --lines=30");
            eprintln!("--- the VM's journal\n{}", journal.unwrap_or_else(|error| error));
        }
    }
}
