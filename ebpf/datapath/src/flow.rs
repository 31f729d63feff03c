//! Remembering who started each flow.

use crate::layout::{Address, Flow, FlowKey, Timeouts, digest};
use crate::packet::{Kind, Packet, SCTP, TCP, UDP};

/// Flows are split among several tables, so that a flood into one cannot push flows out of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlowTable {
    /// Flows that the node opened. The least recently used make room.
    Opened,
    /// The node's established TCP connections. Nothing is evicted; when it is full they stay in
    /// `Opened`.
    Settled,
    /// The established connections of the host's own sockets once `Settled` is full, as pods can make it.
    Reserved,
    /// Inbound flows other than TCP, so that the node's answer is not taken for a request.
    Admitted,
}

pub trait State {
    /// The current time, in [`crate::layout::ticks`].
    fn now(&self) -> u32;
    /// A number that is quicker to read than the time, and changes at least every three seconds.
    fn moment(&self) -> u64;
    /// Runs `change` on the flow in place, if there is one.
    fn with<R>(
        &self,
        table: FlowTable,
        key: &FlowKey,
        change: impl FnOnce(&mut Flow) -> Option<R>,
    ) -> Option<R>;
    fn insert(&self, table: FlowTable, key: &FlowKey, flow: Flow) -> bool;
    fn remove(&self, table: FlowTable, key: &FlowKey);
    /// Whether the node has opened a flow from a port. This spares packets to servers' ports and closed ports
    /// a lookup in the hash tables.
    fn is_marked(&self, port_mark: u32) -> bool;
    fn mark(&self, port_mark: u32);
    /// Whether the agent that left the tables has stopped giving signs of life.
    fn is_unattended(&self) -> bool;
    /// Stores `digest` in its place of a small cache, and returns whether it was already there.
    fn repeats(&self, digest: u64) -> bool;
}

impl FlowKey {
    /// The flow of a packet that the node sends.
    #[inline(always)]
    pub fn sending(packet: &Packet) -> Self {
        Self {
            local: packet.source,
            remote: packet.destination,
            local_port: packet.source_port,
            remote_port: packet.destination_port,
            protocol: packet.protocol.into(),
            is_ipv6: packet.is_ipv6.into(),
        }
    }

    #[inline(always)]
    pub fn receiving(packet: &Packet) -> Self {
        Self::sending(&packet.reversed())
    }

    /// The key without its local end, which matches the flow whatever source NAT makes of it.
    #[inline(always)]
    fn remote_only(&self) -> Self {
        Self { local: Address::default(), local_port: 0, ..*self }
    }

    /// The key without its remote end, which matches the flow whatever destination NAT makes of it.
    #[inline(always)]
    fn local_only(&self) -> Self {
        Self { remote: Address::default(), remote_port: 0, ..*self }
    }

    #[inline(always)]
    pub fn port_mark(&self) -> u32 {
        let group = match self.protocol as u8 {
            TCP => 0,
            UDP => 1,
            _ => 2,
        };
        group << 16 | u32::from(self.local_port)
    }
}

impl Timeouts {
    #[inline(always)]
    pub fn of(&self, protocol: u8, phase: u32) -> u32 {
        match protocol {
            TCP if phase == Flow::OPEN => self.tcp,
            TCP => self.tcp_transient,
            UDP => self.udp,
            SCTP => self.sctp,
            crate::packet::ICMP | crate::packet::ICMPV6 => self.icmp,
            _ => self.other,
        }
    }
}

struct Touched {
    phase: u32,
    was_renewed: bool,
}

pub struct Flows<'a, S> {
    pub state: &'a S,
    pub timeouts: &'a Timeouts,
}

impl<S: State> Flows<'_, S> {
    /// Notes a packet that leaves. Returns whether it opened a flow, or renewed a flow of datagrams.
    #[inline(always)]
    pub fn note_sent(&self, packet: &Packet, is_from_host: bool) -> bool {
        let key = FlowKey::sending(packet);
        match packet.kind {
            Kind::Syn | Kind::Query => {}
            Kind::Datagram => {
                if let Some(touched) = self.touch(FlowTable::Opened, &key) {
                    return touched.was_renewed;
                }
                if self.touch(FlowTable::Admitted, &key).is_some() {
                    return false;
                }
            }
            Kind::Segment | Kind::Fin | Kind::Reset => {
                // Only the node's own FIN or reset is believed: we do not check sequence numbers.
                if self.was_opened(&key) && packet.kind != Kind::Segment {
                    self.unsettle(&key, Flow::CLOSING);
                }
                return false;
            }
            Kind::Answer | Kind::Error | Kind::Notice => return false,
        }
        self.open(&key, if is_from_host { Flow::OPENING_FOR_HOST } else { Flow::OPENING });
        true
    }

    /// Records a connection whose start we did not see as one that the node opened.
    #[inline(always)]
    pub fn adopt(&self, packet: &Packet) {
        let key = FlowKey::sending(packet);
        if !self.was_opened(&key) {
            self.open(&key, Flow::OPEN);
        }
    }

    /// Notes that a program after ours may replace the packet's source.
    #[inline(always)]
    pub fn note_remote_end(&self, packet: &Packet) {
        self.open(&FlowKey::sending(packet).remote_only(), Flow::OPEN);
    }

    /// Notes that a program after ours may replace the packet's destination.
    #[inline(always)]
    pub fn note_local_end(&self, packet: &Packet) {
        self.open(&FlowKey::sending(packet).local_only(), Flow::OPEN);
    }

    #[inline(always)]
    pub fn knows_either_end(&self, packet: &Packet) -> bool {
        let key = FlowKey::receiving(packet);
        let knows = |end: FlowKey| {
            self.state.is_marked(end.port_mark()) && self.touch(FlowTable::Opened, &end).is_some()
        };
        knows(key.remote_only()) || knows(key.local_only())
    }

    /// Notes a packet that a rule let in.
    #[inline(always)]
    pub fn note_admitted(&self, packet: &Packet) {
        let key = FlowKey::receiving(packet);
        if packet.kind == Kind::Datagram {
            self.admit(&key);
        } else if packet.kind == Kind::Syn && self.state.is_marked(key.port_mark()) {
            // An earlier outbound connection on the same ports must not shelter this one.
            self.state.remove(FlowTable::Settled, &key);
            self.state.remove(FlowTable::Reserved, &key);
            self.state.remove(FlowTable::Opened, &key);
        }
    }

    /// Notes that a program after ours may send the datagram on to another address, whose answer we
    /// will see before that program has put the node's back.
    #[inline(always)]
    pub fn note_admitted_remote_end(&self, packet: &Packet) {
        if packet.kind == Kind::Datagram {
            self.admit(&FlowKey::receiving(packet).remote_only());
        }
    }

    /// A flow need only be renewed now and then, so its other packets of the same moment skip the table.
    #[inline(always)]
    fn admit(&self, key: &FlowKey) {
        let ports = u64::from(key.local_port) << 48 | u64::from(key.remote_port) << 32;
        let rest = ports | u64::from(key.protocol) << 16 | u64::from(key.is_ipv6);
        if !self.state.repeats(digest(self.state.moment(), key.local, key.remote, rest))
            && self.touch(FlowTable::Admitted, key).is_none()
        {
            self.insert(FlowTable::Admitted, key, Flow::OPEN);
        }
    }

    /// Whether a packet that leaves goes in its flow's first direction. Inbound TCP and ICMP have no
    /// entries here, so nftables stops what only poses as an answer to them.
    #[inline(always)]
    pub fn is_request(&self, packet: &Packet, beside_foreign_nat: bool) -> bool {
        let key = FlowKey::sending(packet);
        match packet.kind {
            Kind::Syn | Kind::Query | Kind::Notice => true,
            Kind::Answer | Kind::Error => false,
            Kind::Datagram
                if beside_foreign_nat && self.touch(FlowTable::Admitted, &key.remote_only()).is_some() =>
            {
                false
            }
            kind => {
                self.was_opened(&key)
                    || kind == Kind::Datagram && self.touch(FlowTable::Admitted, &key).is_none()
            }
        }
    }

    /// Whether an arriving packet belongs to a flow that the node opened.
    #[inline(always)]
    pub fn note_reply(&self, packet: &Packet) -> bool {
        if matches!(packet.kind, Kind::Syn | Kind::Query | Kind::Error | Kind::Notice) {
            return false;
        }
        let key = FlowKey::receiving(packet);
        if !self.state.is_marked(key.port_mark()) {
            return false;
        }
        let Some((table, phase)) = self.find(&key) else { return false };
        match (packet.kind, table) {
            // The reset may be forged, so the flow keeps its lifetime and only becomes evictable.
            (Kind::Reset, FlowTable::Settled | FlowTable::Reserved) => self.unsettle(&key, phase),
            (Kind::Segment, FlowTable::Opened) if phase != Flow::CLOSING => self.settle(&key, phase),
            _ => {}
        }
        true
    }

    #[inline(always)]
    pub fn was_opened(&self, key: &FlowKey) -> bool {
        self.state.is_marked(key.port_mark()) && self.find(key).is_some()
    }

    #[inline(always)]
    fn open(&self, key: &FlowKey, phase: u32) {
        self.state.mark(key.port_mark());
        self.insert(FlowTable::Opened, key, phase);
    }

    #[inline(always)]
    fn settle(&self, key: &FlowKey, phase: u32) {
        if self.insert(FlowTable::Settled, key, Flow::OPEN)
            || phase == Flow::OPENING_FOR_HOST && self.insert(FlowTable::Reserved, key, Flow::OPEN)
        {
            self.state.remove(FlowTable::Opened, key);
        } else {
            self.insert(FlowTable::Opened, key, Flow::OPEN);
        }
    }

    #[inline(always)]
    fn unsettle(&self, key: &FlowKey, phase: u32) {
        self.insert(FlowTable::Opened, key, phase);
        self.state.remove(FlowTable::Settled, key);
        self.state.remove(FlowTable::Reserved, key);
    }

    /// Returns an outbound flow's table and phase. A flow moves between tables by entering one before it
    /// leaves the other, so looking in the first again cannot miss it.
    #[inline(always)]
    fn find(&self, key: &FlowKey) -> Option<(FlowTable, u32)> {
        let within = |table| Some((table, self.touch(table, key)?.phase));
        if key.protocol != u16::from(TCP) {
            return within(FlowTable::Opened);
        }
        within(FlowTable::Settled)
            .or_else(|| within(FlowTable::Opened))
            .or_else(|| within(FlowTable::Settled))
            .or_else(|| within(FlowTable::Reserved))
    }

    /// Renews a flow that has not expired.
    #[inline(always)]
    fn touch(&self, table: FlowTable, key: &FlowKey) -> Option<Touched> {
        self.state.with(table, key, |flow| {
            let now = self.state.now();
            if flow.expires < now {
                return None;
            }
            let expires = now + self.timeouts.of(key.protocol as u8, flow.phase);
            // Writing only once a tick keeps the line in every core's cache.
            let was_renewed = flow.expires != expires;
            if was_renewed {
                flow.expires = expires;
            }
            Some(Touched { phase: flow.phase, was_renewed })
        })
    }

    #[inline(always)]
    fn insert(&self, table: FlowTable, key: &FlowKey, phase: u32) -> bool {
        let expires = self.state.now() + self.timeouts.of(key.protocol as u8, phase);
        self.state.insert(table, key, Flow { expires, phase })
    }
}
