//! Leading packets to the stages that find their true sender and destination, whatever NAT makes of those.

use std::collections::HashMap;

use rolewall_datapath::layout::COUNTED_OUT;
use rolewall_datapath::packet::{ACK, SYN, TCP};
use rolewall_policy::api::Mode;
use rolewall_policy::net::{ProtoPort, RangeSet, WITH_PORTS, for_the_whole_link};
use rolewall_policy::plan::{Hook, Scope, Stage};

use super::builder::Ruleset;
use super::flow_sets::is_reply;
use super::links::{ChainHook, LinkTests, is_from_pod, is_from_routed_pod, is_from_tunnel};
use super::ports::Destination;
use super::preliminaries::in_mode;
use super::sampling::SPOOFED;
use crate::dataplane::nftables::expressions::{
    CT_DIRECTION, CT_STATE, CT_STATUS, IN_LINK, LINK_TO_SOURCE, LOCAL, NO_LINK, Name, NftRule, ORIGINAL,
    OUT_LINK, SAME_LINK_TO_SOURCE, SOURCE_TYPE, STATE_ESTABLISHED, STATE_INVALID_OR_UNTRACKED, STATE_RELATED,
    STATUS_DNAT, Verdict, rule,
};
use crate::model::{Desired, LOOPBACK_INDEX};

/// The chain that a packet for another node jumps to before that node's rules. It accepts what they are not for.
pub fn prelude_chain(stage: &Stage) -> Name {
    in_mode(if stage.hook == Hook::PodToOtherNode { "pod_to_node" } else { "host_to_node" }, stage.mode)
        .into()
}

/// One stage, and the chains that it is lowered to.
pub struct Lowered<'a> {
    pub stage: &'a Stage,
    /// The chain that accepts replies, if the stage needs one.
    pub preliminaries: Option<Name>,
    pub decision: &'a Name,
}

impl Lowered<'_> {
    pub fn filter(&self) -> Vec<NftRule> {
        // nft: jump preliminaries_…
        // nft: goto DECISION
        self.preliminaries
            .iter()
            .map(|chain| rule().jump(chain))
            .chain([rule().goto(self.decision)])
            .collect()
    }
}

/// Makes the rules for the stages of one mode.
pub struct PodRules<'a> {
    pub desired: &'a Desired,
    pub mode: Mode,
    pub stages: &'a HashMap<Hook, Lowered<'a>>,
}

impl PodRules<'_> {
    fn chain(&self, ruleset: &mut Ruleset, name: &str, rules: Vec<NftRule>) -> Name {
        ruleset.named_chain(&in_mode(name, self.mode), rules)
    }

    fn to_own_address(&self, ruleset: &mut Ruleset, destination: Destination) -> Vec<NftRule> {
        ruleset.among(destination.address, &self.desired.plan.own_addresses)
    }

    /// Returns the chain for what arrives by a link that is no uplink. It returns for a tunnel's packet to the node,
    /// which is then filtered before NAT as an uplink's is, so that hostPorts and NodePorts are covered. `hits`
    /// end what is for the node and is in the cache.
    pub fn not_uplink(&self, ruleset: &mut Ruleset, hits: Vec<NftRule>) -> Name {
        // nft: POD_LINK goto check_source
        let check = self.stages.get(&Hook::Spoofed).map(|spoofed| {
            let check_source = self.check_source(ruleset, spoofed.decision);
            is_from_routed_pod(ruleset).goto(&check_source)
        });
        let check: Vec<_> = check.into_iter().chain([rule().accept()]).collect();
        // nft: TUNNEL ct direction reply accept
        // nft: TUNNEL return
        // nft: meta l4proto tcp ct state established accept
        let tunnel = is_from_tunnel(ruleset);
        let to_own = vec![
            tunnel.clone().and(&is_reply()).accept(),
            tunnel.then(Verdict::Return),
            is_open_tcp().accept(),
        ];
        let to_own = self.chain(ruleset, "not_uplink_to_own", [hits, to_own, check.clone()].concat());
        let from_own = self.chain(ruleset, "not_uplink_from_own", check.clone());
        // A pod could pose as either end of the node's own flows, but for TCP, whose sequence numbers it does not know.
        // nft: meta l4proto tcp ct direction reply accept
        // nft: ip daddr OWN goto not_uplink_to_own
        // nft: meta l4proto tcp ct state established accept
        // nft: ip saddr OWN goto not_uplink_from_own
        // nft: ct state established accept
        // nft: ct direction reply accept
        let mut chain = vec![is_reply().protocol(TCP).accept()];
        chain.extend(
            self.to_own_address(ruleset, Destination::NOW).into_iter().map(|test| test.goto(&to_own)),
        );
        chain.push(is_open_tcp().accept());
        let own_sources = ruleset.among(|family| family.source, &self.desired.plan.own_addresses);
        chain.extend(own_sources.into_iter().map(|test| test.goto(&from_own)));
        chain.extend([rule().has(CT_STATE, STATE_ESTABLISHED).accept(), is_reply().accept()]);
        self.chain(ruleset, "not_uplink", [chain, check].concat())
    }

    /// A source is a pod's own if it is routed to the pod's link. Cilium routes its pods through a link of its own,
    /// so a route that stays within the node will do too.
    fn check_source(&self, ruleset: &mut Ruleset, decision: &Name) -> Name {
        let no_link = NO_LINK.to_ne_bytes();
        let is_foreign = LinkTests(&self.desired.uplinks).is_exit(ruleset, LINK_TO_SOURCE, true);
        let is_foreign = is_foreign.into_iter().chain([rule().is(LINK_TO_SOURCE, no_link)]);
        // nft: fib saddr . iif oif != 0 accept
        // nft: fib saddr oif @exits_…|0 meta priority set SPOOFED goto DECISION
        let mut chain = vec![rule().is_not(SAME_LINK_TO_SOURCE, no_link).accept()];
        chain.extend(is_foreign.map(|test| test.set_priority(SPOOFED).goto(decision)));
        chain.push(rule().accept());
        self.chain(ruleset, "check_source", chain)
    }

    /// Returns the rules that come before ingress, for what reaches the node by a link that is no uplink.
    pub fn at_input(&self, ruleset: &mut Ruleset) -> Vec<NftRule> {
        // nft: ct direction original ct original ip daddr OWN accept
        // nft: ct state invalid,untracked ip daddr OWN accept
        let tracked = self
            .to_own_address(ruleset, Destination::BEFORE_NAT)
            .into_iter()
            .map(|test| is_request().and(&test));
        let untracked = self.to_own_address(ruleset, Destination::NOW).into_iter();
        let untracked = untracked.map(|test| rule().has(CT_STATE, STATE_INVALID_OR_UNTRACKED).and(&test));
        let filtered_before = ruleset
            .named_chain("filtered_before_nat", tracked.chain(untracked).map(NftRule::accept).collect());

        let mut from_pod = self.via_service(ruleset);
        if let Some(lowered @ Lowered { stage: Stage { scope: Some(scope), .. }, .. }) =
            self.stages.get(&Hook::PodToOwnNode)
        {
            let filter = self.chain(ruleset, "filter_own_pod", lowered.filter());
            // nft: ip saddr SCOPE goto filter_own_pod
            let sources = ruleset.among(|family| family.source, &scope.addresses);
            let in_scope =
                self.chain(ruleset, "own_pod", sources.into_iter().map(|test| test.goto(&filter)).collect());
            // nft: PORTS goto own_pod
            from_pod.extend(
                Destination::NOW
                    .port_tests(ruleset, &scope.ports)
                    .into_iter()
                    .map(|test| test.goto(&in_scope)),
            );
        }
        let from_pod = self.chain(ruleset, "from_pod", from_pod);
        // nft: POD_LINK jump from_pod
        // nft: TUNNEL jump filtered_before_nat
        vec![is_from_pod(ruleset).jump(&from_pod), is_from_tunnel(ruleset).jump(&filtered_before)]
    }

    /// Returns rules that end a pod's packet if a rule is about the Service's address that it was first sent to.
    fn via_service(&self, ruleset: &mut Ruleset) -> Vec<NftRule> {
        let Some(Lowered { stage: Stage { scope: Some(scope), .. }, decision, .. }) =
            self.stages.get(&Hook::PodToService)
        else {
            return Vec::new();
        };
        let decide = self.within_scope(ruleset, "service", scope, decision);
        // IPVS translates without telling conntrack.
        // nft: ct status dnat|ct original ip daddr NAMED ct direction original jump service
        let named = scope
            .addresses
            .without(&self.desired.plan.own_addresses)
            .without(&for_the_whole_link().collect());
        let translated =
            ruleset.among(Destination::BEFORE_NAT.address, &named).into_iter().chain([is_translated()]);
        translated.map(|test| test.and(&is_request()).jump(&decide)).collect()
    }

    /// Returns a chain that leads to `decision` if NAT has taken the packet from the scope's addresses to its ports.
    fn within_scope(&self, ruleset: &mut Ruleset, name: &str, scope: &Scope, decision: &Name) -> Name {
        // nft: ct state related return
        // nft: ct state invalid,untracked return
        // nft: OTHER_PORTS return
        // nft: ct original ip daddr != SCOPE return
        // nft: goto DECISION
        let states = [STATE_RELATED, STATE_INVALID_OR_UNTRACKED].map(|state| rule().has(CT_STATE, state));
        let other_ports = Destination::NOW.port_tests(ruleset, &RangeSet::all().without(&scope.ports));
        let other_addresses = ruleset.not_among(Destination::BEFORE_NAT.address, &scope.addresses);
        let outside = states.into_iter().chain(other_ports).chain(other_addresses);
        let chain = outside.map(|test| test.then(Verdict::Return)).chain([rule().goto(decision)]).collect();
        self.chain(ruleset, name, chain)
    }

    /// Returns the rules that filter a flow's first packets again if NAT has led them to a protected port.
    pub fn translated(&self, ruleset: &mut Ruleset) -> Option<Vec<NftRule>> {
        let Lowered { stage, decision, .. } = self.stages.get(&Hook::Translated)?;
        let scope = stage.scope.as_ref()?;
        let decide = self.within_scope(ruleset, "protected", scope, decision);
        // nft: ct state established accept
        // nft: iif lo accept
        // nft: ct status dnat goto protected
        // nft: ct original PROTECTED_PORT accept
        // nft: goto protected
        let mut chain = vec![
            rule().has(CT_STATE, STATE_ESTABLISHED).accept(),
            rule().is(IN_LINK, LOOPBACK_INDEX.to_ne_bytes()).accept(),
            is_translated().goto(&decide),
        ];
        chain.extend(
            Destination::BEFORE_NAT.port_tests(ruleset, &scope.ports).into_iter().map(NftRule::accept),
        );
        chain.push(rule().goto(&decide));
        Some(chain)
    }

    /// Returns the rules that apply the other nodes' rules to what leaves, before source NAT.
    pub fn to_nodes(&self, ruleset: &mut Ruleset) -> Option<Vec<NftRule>> {
        let pods = self.stages.get(&Hook::PodToOtherNode)?;
        self.pod_prelude(ruleset, pods);
        let from_host = self.stages.get(&Hook::HostToOtherNode).map_or(Verdict::Accept, |host| {
            // nft: oif lo accept
            // nft: fib saddr type != local accept
            let not_ours =
                [rule().is(OUT_LINK, LOOPBACK_INDEX.to_ne_bytes()), rule().is_not(SOURCE_TYPE, LOCAL)];
            let prelude = not_ours
                .map(NftRule::accept)
                .into_iter()
                .chain(host.preliminaries.iter().map(|chain| rule().jump(chain)));
            ruleset.named_chain(&prelude_chain(host.stage), prelude.collect());
            Verdict::Goto(host.decision.clone())
        });
        // nft: iif 0 accept|goto to_nodes_…
        let mut chain = vec![rule().is(IN_LINK, NO_LINK.to_ne_bytes()).then(from_host)];
        // A packet that a tunnel has wrapped has that tunnel as its input link.
        // nft: iif @exits_… accept
        chain.extend(LinkTests(&self.desired.uplinks).is_exit(ruleset, IN_LINK, false).map(NftRule::accept));
        chain.push(rule().goto(pods.decision));
        Some(chain)
    }

    fn pod_prelude(&self, ruleset: &mut Ruleset, pods: &Lowered<'_>) {
        // A CNI may have delivered the connection's SYN past conntrack.
        // nft: tcp flags & (syn | ack) != syn ct state != established accept
        let is_stray =
            rule().flags_not(SYN | ACK, SYN).protocol(TCP).masked(CT_STATE, STATE_ESTABLISHED, [0; 4]);
        let mut from_pod = vec![is_stray.accept()];
        from_pod.extend(pods.preliminaries.iter().map(|chain| rule().jump(chain)));
        from_pod.extend(self.via_service(ruleset));
        let from_pod = self.chain(ruleset, "pod_request", from_pod);

        // What IPsec has wrapped keeps the pod's link, but has the node's address.
        // nft: meta priority set 0:7300 ct direction reply accept
        // nft: fib saddr type local accept
        let mut chain = vec![
            rule().set_priority(COUNTED_OUT).and(&is_reply()).accept(),
            rule().is(SOURCE_TYPE, LOCAL).accept(),
        ];
        // Whoever a Service leads to another node's protected port has only a pod's rights there.
        // IPVS translates without telling conntrack.
        // nft: PROTECTED_PORT ct status dnat|ct original OTHER_PORT return
        if let Some(scope) =
            self.stages.get(&Hook::Translated).and_then(|lowered| lowered.stage.scope.as_ref())
        {
            let with_ports = WITH_PORTS.into_iter().map(ProtoPort::all_of).collect::<RangeSet<_>>();
            let mut led = Destination::BEFORE_NAT.port_tests(ruleset, &with_ports.without(&scope.ports));
            led.push(is_translated());
            for protected in Destination::NOW.port_tests(ruleset, &scope.ports) {
                chain.extend(led.iter().map(|test| protected.clone().and(test).then(Verdict::Return)));
            }
        }
        chain.extend(LinkTests(&self.desired.uplinks).skip_unfiltered(ruleset, ChainHook::Input));
        // nft: POD_LINK goto pod_request
        chain.extend([is_from_pod(ruleset).goto(&from_pod), rule().accept()]);
        ruleset.named_chain(&prelude_chain(pods.stage), chain);
    }
}

fn is_request() -> NftRule {
    rule().is(CT_DIRECTION, ORIGINAL)
}

pub fn is_open_tcp() -> NftRule {
    rule().protocol(TCP).has(CT_STATE, STATE_ESTABLISHED)
}

fn is_translated() -> NftRule {
    rule().has(CT_STATUS, STATUS_DNAT)
}
