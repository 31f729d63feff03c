//! Any text is refused with a reason, or imports as a valid policy that enforces nothing yet.

#![no_main]

use libfuzzer_sys::fuzz_target;
use rolewall_analysis::import::{Import, import};
use rolewall_policy::diagnostic::{Severity, Source};
use rolewall_policy::resolve::PolicySet;

fuzz_target!(|text: &str| {
    let source = |text: &str| [Source { name: "input".into(), text: text.into() }];
    let Import { policy, findings } = import(&source(text), "imported");
    assert!(findings.iter().all(|found| found.file == "input" && found.line > 0));
    assert_eq!(policy.is_none(), findings.iter().any(|found| found.severity == Severity::Error));
    if let Some(policy) = policy {
        let (read, _) = PolicySet::parse(&source(&policy)).expect(&policy);
        assert!(read.enforcing_names().is_empty(), "{policy}");
    }
});
