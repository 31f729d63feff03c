//! Help, colour and pipes, for every command alike.

use std::io;
use std::process::{Command, Stdio};

use rolewall_lab::{Backend, EXAMPLE_POLICY, Scene, binary};

use crate::Desk;

const DROPPED: &str = "explain --policy policy.yaml --role worker --from 192.0.2.1 --port 23/tcp";
const RED: &str = "\x1b[31m";

impl Desk {
    /// What a shell's `line` shows on a pseudo-terminal. `$ROLEWALL` is the binary.
    fn on_a_terminal(&self, line: &str) -> String {
        let mut script = Command::new("script");
        script.args(["--quiet", "--command", line, "/dev/null"]).current_dir(&self.0).stdin(Stdio::null());
        script.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        let output = script.env("TERM", "xterm").env("ROLEWALL", binary()).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    }
}

#[test]
fn each_command_s_help_has_an_example_that_parses() {
    let desk = Desk::new();
    let help = desk.run("--help").out;
    let listed = help.lines().skip_while(|&line| line != "Commands:").skip(1);
    let commands: Vec<_> = listed.map_while(|line| line.split_whitespace().next()).collect();
    assert!(commands.contains(&"explain"), "{help}");
    for command in commands.into_iter().filter(|&command| command != "help") {
        let help = desk.run(&format!("{command} --help")).out;
        let examples = help.split_once("\nExample").map_or("", |(_, examples)| examples);
        let examples: Vec<_> = examples.lines().filter_map(|line| line.strip_prefix("  rolewall ")).collect();
        assert!(examples.iter().any(|example| example.starts_with(command)), "{command} has no example");
        for example in examples {
            // A flag that does not exist is an error before --help is reached, and nothing runs.
            let arguments = example.split(['>', '|']).next().unwrap().trim();
            let outcome = desk.run(&format!("{arguments} --help"));
            assert_eq!(outcome.status, 0, "{example}: {}", outcome.err);
        }
    }
}

#[test]
fn colour_is_only_for_a_terminal_that_wants_it() {
    let desk = Desk::new();
    desk.write("odd.yaml", EXAMPLE_POLICY.replace("10.20.8.0/24", "10.20.8.1/24"));
    desk.write("bad.yaml", EXAMPLE_POLICY.replace("[22/tcp]", "[22]"));
    for (arguments, painted) in [
        (DROPPED, format!("{RED}drop")),
        (&DROPPED.replace("23/tcp", "80/tcp"), "\x1b[32mallow".into()),
        ("check odd.yaml", "\x1b[33mwarning".into()),
        ("check bad.yaml", format!("{RED}error")),
        ("check absent.yaml", format!("{RED}error")),
        (&DROPPED.replace("policy.yaml", "bad.yaml"), format!("{RED}error")),
    ] {
        let coloured = desk.on_a_terminal(&format!("$ROLEWALL {arguments}"));
        assert!(coloured.contains(&painted), "{arguments}: {coloured:?}");
        for line in [format!("NO_COLOR=1 $ROLEWALL {arguments}"), format!("$ROLEWALL {arguments} 2>&1 | cat")]
        {
            let plain = desk.on_a_terminal(&line);
            assert!(plain.contains(&painted[RED.len()..]) && !plain.contains('\x1b'), "{line}: {plain:?}");
        }
    }
    let json = desk.on_a_terminal(&format!("$ROLEWALL {DROPPED} --output json"));
    assert!(serde_json::from_str::<serde_json::Value>(&json).is_ok(), "{json:?}");
}

/// The exit status, with nobody at the other end of standard output or error.
fn status_unread(desk: &Desk, arguments: &str) -> Option<i32> {
    let closed = || io::pipe().unwrap().1;
    let mut command = Command::new("timeout");
    command.arg("30").arg(binary()).args(arguments.split(' ')).current_dir(&desk.0);
    command.stdout(closed()).stderr(closed()).status().unwrap().code()
}

#[test]
fn a_closed_pipe_changes_no_exit_status() {
    let desk = Desk::new();
    for (arguments, status) in [
        ("--help", 0),
        ("check policy.yaml", 0),
        (DROPPED, 0),
        ("matrix --policy policy.yaml", 0),
        ("diff policy.yaml policy.yaml", 0),
        ("completions bash", 0),
        ("crd", 0),
        ("schema", 0),
        ("init kubeadm --network admins=10.20.8.0/24", 0),
        ("check nodes.yaml", 1),
        ("check absent.yaml", 1),
        ("status --state-dir absent", 1),
        ("status --state-dir absent --watch", 1),
        ("frob", 2),
    ] {
        assert_eq!(status_unread(&desk, arguments), Some(status), "{arguments}");
    }
}

#[test]
fn a_watch_redraws_a_terminal_and_ends_with_its_pipe() {
    let scene = Scene::new();
    let _agent = scene.node.agent(Backend::Nftables).start();
    let desk = Desk(scene.node.folder.clone());
    let watch = "status --state-dir state --watch";
    let shown = desk.on_a_terminal(&format!(
        "stty rows 16 cols 120; NO_COLOR=1 timeout --foreground 4 $ROLEWALL {watch}"
    ));
    let frames: Vec<_> = shown.split("\x1b[H").skip(1).collect();
    assert!(frames.len() >= 2 && frames.iter().all(|frame| frame.matches('\n').count() < 16), "{shown:?}");
    assert!(frames[0].contains("DROPPED/S") && frames[0].contains("more lines)"), "{shown:?}");
    for output in ["text", "json"] {
        assert_eq!(status_unread(&desk, &format!("{watch} --output {output}")), Some(0));
    }
}
