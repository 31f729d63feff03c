//! Any text is refused or compiles, and a policy that is written back means the same.

#![no_main]

use std::sync::LazyLock;

use jiff::Timestamp;
use libfuzzer_sys::fuzz_target;
use rolewall_analysis::lint;
use rolewall_analysis::suggest::Proposal;
use rolewall_policy::cluster::{Identity, Snapshot, parse_nodes};
use rolewall_policy::diagnostic::Source;
use rolewall_policy::plan::{Compiler, compile};
use rolewall_policy::resolve::PolicySet;

const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

static CLUSTER: LazyLock<Snapshot> = LazyLock::new(|| {
    Snapshot::of_nodes(parse_nodes(&source(include_str!("../../examples/nodes.yaml"))).unwrap().0)
});

fn source(text: &str) -> Source {
    Source { name: "input".into(), text: text.into() }
}

fuzz_target!(|text: &str| {
    let sources = vec![source(text)];
    let read = match PolicySet::parse(&sources) {
        Ok((read, _)) => read,
        Err(errors) => return assert!(errors.to_string().starts_with("input:")),
    };
    lint::warnings(&Compiler::new(&read, &CLUSTER, NOW), true);

    // With nothing observed, a proposal is the policies as they are.
    let written = Proposal::new(Vec::new(), Some(sources)).expect("it can be written back").yaml;
    let (reread, _) = PolicySet::parse(&[source(&written)]).expect(&written);
    for node in CLUSTER.nodes().iter().map(Identity::from) {
        let plan = |policies| compile(policies, &CLUSTER, &node, NOW);
        assert_eq!(plan(&read), plan(&reread), "{written}");
    }
});
