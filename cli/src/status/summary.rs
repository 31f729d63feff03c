//! The agent's report as text.

use rolewall_control::report::{ErrorSource, Report};
use rolewall_policy::diagnostic::printable;

use crate::style::{BAD, CAUTION, GOOD, paint};
use crate::table;

pub fn as_text(report: &Report, counters: &str) -> String {
    let interfaces =
        report.interfaces.iter().map(|i| vec![i.name.clone(), i.backend.name().into(), i.reason.clone()]);
    [&summary(report), &table::plain(&["INTERFACE", "BACKEND", "WHY"], 3, interfaces), counters].join("\n\n")
}

fn summary(report: &Report) -> String {
    let state = match (report.paused, report.enforcing) {
        (true, _) => paint(CAUTION, "paused by `rolewall uninstall`; restart the agent to enforce again"),
        (_, true) if report.auditing && !report.dropping => paint(CAUTION, "auditing"),
        (_, true) => paint(GOOD, "enforcing"),
        _ if report.idle => "idle: the cluster has no policy".into(),
        (_, false) => paint(BAD, "not enforcing"),
    };
    let mode = match (report.dropping, report.auditing) {
        (true, true) => "Enforce, and Audit beside it",
        (true, false) => "Enforce",
        (false, true) => "Audit: nothing is dropped",
        (false, false) => "(none)",
    };
    let held: Vec<_> = report.roles.iter().filter(|role| role.held).map(|role| role.name.as_str()).collect();
    let mut lines = vec![
        ("state:".to_owned(), state),
        ("mode:".into(), mode.into()),
        ("node:".into(), report.node.as_deref().map_or("(not among the Nodes)".into(), printable)),
        ("roles:".into(), if held.is_empty() { "(none)".into() } else { printable(&held.join(", ")) }),
        (
            "policies:".into(),
            format!("{} (revision {})", printable(&report.policies.join(", ")), printable(&report.revision)),
        ),
    ];
    match &report.boot_problem {
        Some(why) => lines.push(("boot:".into(), paint(CAUTION, format!("not covered: {}", printable(why))))),
        None if report.boot_covered => lines.push(("boot:".into(), "covered".into())),
        None => {}
    }
    for (resource, _) in report.watches.iter().filter(|(_, watch)| !watch.up) {
        let message = format!("cannot watch the cluster's {}; see the log", printable(resource));
        lines.push(("out of date:".into(), paint(CAUTION, message)));
    }
    for (source, message) in &report.rejected {
        let label = match source {
            ErrorSource::Policy if report.policy_missing => "policy missing:".into(),
            _ => format!("rejected {}:", source.name()),
        };
        lines.extend(message.lines().map(|line| (label.clone(), paint(BAD, printable(line)))));
    }
    lines.extend(
        report.warnings.iter().map(|warning| ("warning:".into(), paint(CAUTION, printable(warning)))),
    );
    let width = lines.iter().map(|(label, _)| label.len()).max().unwrap_or_default();
    lines.iter().map(|(label, text)| format!("{label:<width$}  {text}")).collect::<Vec<_>>().join("\n")
}
