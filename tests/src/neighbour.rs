//! Another tool's eBPF programs on a host's link.

use std::net::{IpAddr, SocketAddr};

use aya::Ebpf;
use aya::maps::{Array, HashMap};
use aya::programs::tc::{NlOptions, TcAttachOptions, qdisc_add_clsact};
use aya::programs::{LinkOrder, SchedClassifier, TcAttachType, Xdp, XdpMode};
use aya::util::KernelVersion;

use crate::artifact;
use crate::host::Host;

/// Where a tc program goes. Before Linux 6.6, each is a filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    First,
    Last,
    /// A filter of priority 1 on any kernel.
    Filter,
}

/// Its programs are detached when it is dropped.
pub struct Neighbour {
    host: Host,
    link: String,
    object: Option<Ebpf>,
}

impl Neighbour {
    pub fn new(host: &Host, link: &str) -> Self {
        let object = Some(Ebpf::load_file(artifact("LAB_PROGRAMS")).unwrap());
        Self { host: host.clone(), link: link.into(), object }
    }

    /// Programs that end the chain both ways, and translate what they are told to.
    pub fn translator(host: &Host, link: &str, position: Position) -> Self {
        let mut neighbour = Self::new(host, link);
        neighbour.attach_tc("translate_out", TcAttachType::Egress, position);
        neighbour.attach_tc("translate_in", TcAttachType::Ingress, position);
        neighbour
    }

    /// Attaches one that translates nothing, which still makes the agent trust its own flows less.
    pub fn bystander(host: &Host) -> Self {
        Self::translator(host, "eth0", Position::Last)
    }

    fn object(&mut self) -> &mut Ebpf {
        self.object.as_mut().unwrap()
    }

    /// Returns the program's id.
    pub fn attach_xdp(&mut self, name: &str) -> u32 {
        let (host, link) = (self.host.clone(), self.link.clone());
        let program: &mut Xdp = self.object().program_mut(name).unwrap().try_into().unwrap();
        program.load().unwrap();
        host.enter(|| program.attach(&link, XdpMode::Driver)).unwrap();
        program.info().unwrap().id()
    }

    /// Returns the program's id.
    pub fn attach_tc(&mut self, name: &str, side: TcAttachType, position: Position) -> u32 {
        let (host, link) = (self.host.clone(), self.link.clone());
        let has_tcx = KernelVersion::current().unwrap() >= KernelVersion::new(6, 6, 0);
        let program: &mut SchedClassifier = self.object().program_mut(name).unwrap().try_into().unwrap();
        program.load().unwrap();
        host.enter(|| {
            let options = match position {
                Position::First if has_tcx => TcAttachOptions::TcxOrder(LinkOrder::first()),
                Position::Last if has_tcx => TcAttachOptions::TcxOrder(LinkOrder::last()),
                _ => {
                    // It fails if there is one already.
                    let _ = qdisc_add_clsact(&link);
                    let priority = if position == Position::Last { 50 } else { 1 };
                    TcAttachOptions::Netlink(NlOptions { priority, handle: 1.into(), classid: None })
                }
            };
            program.attach_with_options(&link, side, options).unwrap()
        });
        program.info().unwrap().id()
    }

    /// What leaves from `inside` gets the source `outside`, and the reverse. With `redirect`, what
    /// arrives goes straight to that link, and netfilter never sees it.
    pub fn translate(&mut self, inside: SocketAddr, outside: SocketAddr, redirect: Option<&str>) {
        let link = redirect.map_or(0, |link| self.host.index(link));
        let bits = |end: SocketAddr| match end.ip() {
            IpAddr::V4(address) => [address.to_bits().to_be(), end.port().to_be().into()],
            IpAddr::V6(_) => panic!("the translator only knows IPv4"),
        };
        let mut map: HashMap<_, [u32; 2], [u32; 3]> =
            self.object().map_mut("TRANSLATIONS").unwrap().try_into().unwrap();
        for (from, [address, port], link) in [(inside, bits(outside), 0), (outside, bits(inside), link)] {
            map.insert(bits(from), [address, port, link], 0).unwrap();
        }
    }

    /// How many TCP and UDP packets over IPv4 have arrived at the translator.
    pub fn seen(&mut self) -> u64 {
        Array::<_, u64>::try_from(self.object().map("SEEN").unwrap()).unwrap().get(&0, 0).unwrap()
    }
}

impl Drop for Neighbour {
    /// Filters are deleted by the link's index, in whichever namespace the thread is in.
    fn drop(&mut self) {
        self.host.enter(|| drop(self.object.take()));
    }
}
