//! The steps that come before the rules: malformed packets, replies and link upkeep.

use rolewall_datapath::packet::{IGMP, SCTP, TCP, UDP};
use rolewall_datapath::upkeep::{
    DHCP_CLIENT, DHCP_SERVER, DHCPV6_CLIENT, DHCPV6_SERVER, DISCOVERY_TYPES, MLD_TYPES, ROUTER_TYPES,
};

use super::section::Section;
use super::syntax::{
    BROADCAST, DESTINATION_PORT, DESTINATION_TYPE, Field, IPV4, IPV6, LOCAL, Name, Rule, SOURCE_PORT,
    Verdict, rule, transport,
};
use super::tracking::Tracking;

const TCP_HEADER_WORDS: Field = transport(12, 1);
const DHCP_COOKIE: (Field, [u8; 4]) = (transport(8 + 236, 4), [99, 130, 83, 99]);
const DHCPV6_TYPE: Field = transport(8, 1);
/// Advertise, reply and reconfigure.
const DHCPV6_SERVER_TYPES: [u8; 3] = [2, 7, 10];

/// Returns a chain that accepts or drops what needs no rule, and returns for the rest.
pub fn preliminaries(section: &mut Section, tracking: &Tracking<'_>, malformed: &Name) -> Name {
    let drop_malformed = rule().count(malformed).then(Verdict::Drop);
    // Loading a header's last byte fails if the packet is too short to hold it.
    let whole = |protocol, length: u32| rule().protocol(protocol).at_least(transport(length - 1, 1), [0]);

    let udp = [tracking.datagram_replies(UDP), dhcp()].concat();
    let icmp4 = tracking.icmp_replies(section, &IPV4);
    let icmp6 = [ipv6_upkeep(), tracking.icmp_replies(section, &IPV6)].concat();
    let mut chain = vec![
        whole(TCP, 20)
            .at_least(TCP_HEADER_WORDS, [5 << 4])
            .goto(&section.chain("tcp_in", tracking.tcp_replies())),
        whole(UDP, 8).goto(&section.chain("udp_in", udp)),
        whole(SCTP, 12).goto(&section.chain("sctp_in", tracking.datagram_replies(SCTP))),
        whole(IPV4.icmp, 8).goto(&section.chain("icmp4_in", icmp4)),
        whole(IPV6.icmp, 8).goto(&section.chain("icmp6_in", icmp6)),
    ];
    chain.extend([TCP, UDP, SCTP, IPV4.icmp, IPV6.icmp].map(|p| rule().protocol(p).and(&drop_malformed)));
    let multicast = rule().masked(IPV4.destination, [0xf0, 0, 0, 0], [0xe0, 0, 0, 0]);
    chain.push(rule().family(&IPV4).protocol(IGMP).is(IPV4.hop_limit, [1]).and(&multicast).accept());
    chain.extend(tracking.portless_replies());
    section.chain("preliminaries", chain)
}

pub fn to_dhcp_client() -> Rule {
    rule()
        .family(&IPV4)
        .protocol(UDP)
        .is(DESTINATION_PORT, DHCP_CLIENT.to_be_bytes())
        .is(SOURCE_PORT, DHCP_SERVER.to_be_bytes())
}

pub fn to_dhcpv6_client() -> Rule {
    let port = rule().family(&IPV6).protocol(UDP).is(DESTINATION_PORT, DHCPV6_CLIENT.to_be_bytes());
    port.and(&link_local(IPV6.destination))
}

fn dhcp() -> Vec<Rule> {
    let mut chain = vec![
        to_dhcp_client().is(DESTINATION_TYPE, LOCAL).accept(),
        to_dhcp_client().is(DESTINATION_TYPE, BROADCAST).accept(),
        // An offer of an address that is not ours yet. The client's packet socket has had its copy.
        to_dhcp_client().is(DHCP_COOKIE.0, DHCP_COOKIE.1).then(Verdict::Drop),
        to_dhcpv6_client().is(SOURCE_PORT, DHCPV6_SERVER.to_be_bytes()).accept(),
    ];
    // Some servers and relays answer from any port.
    let on_link = to_dhcpv6_client().and(&link_local(IPV6.source));
    chain.extend(DHCPV6_SERVER_TYPES.map(|message| on_link.clone().is(DHCPV6_TYPE, [message]).accept()));
    chain
}

fn ipv6_upkeep() -> Vec<Rule> {
    let message = |message_type, hop_limit| {
        rule()
            .family(&IPV6)
            .protocol(IPV6.icmp)
            .is(IPV6.icmp_type, [message_type])
            .is(IPV6.hop_limit, [hop_limit])
    };
    let discovery = DISCOVERY_TYPES.map(|discovery| message(discovery, 255));
    let router = ROUTER_TYPES.map(|router| message(router, 255).and(&link_local(IPV6.source)));
    let mld = MLD_TYPES.map(|mld| message(mld, 1).and(&link_local(IPV6.source)));
    let mld_without_address = MLD_TYPES.map(|mld| message(mld, 1).is(IPV6.source, [0; 16]));
    discovery.into_iter().chain(router).chain(mld).chain(mld_without_address).map(Rule::accept).collect()
}

/// It came in as link upkeep, and the kernel would now route it on. Prerouting cannot tell, because
/// the node may be a proxy for the address.
pub fn routed_discovery() -> Rule {
    let [first, .., last] = DISCOVERY_TYPES;
    rule()
        .protocol(IPV6.icmp)
        .family(&IPV6)
        .between(IPV6.icmp_type, [first], [last])
        .is(IPV6.hop_limit, [254])
}

fn link_local(address: Field) -> Rule {
    rule().masked(address, (0xffc0_u128 << 112).to_be_bytes(), (0xfe80_u128 << 112).to_be_bytes())
}
