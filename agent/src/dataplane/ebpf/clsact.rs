//! tc filters: how we attach before Linux 6.6, and how many other tools do on any kernel.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use aya::programs::SchedClassifier;
use aya::programs::tc::{NlOptions, SchedClassifierLink, TcAttachOptions, qdisc_add_clsact};
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::tc::{TcAttribute, TcFilterBpfOption, TcHandle, TcMessage, TcOption};

use super::hook::{BpfHook, Occupancy, Side};
use super::pins::Pins;
use crate::host::{Netlink, links};
use crate::model::Link;

/// Within a priority, the newest BPF filter runs first.
const PRIORITY: u16 = 1;
/// Our filter's handle. The next handles are used while a filter is added ahead of another
/// tool's, or of our own old one.
const FIRST_HANDLE: u32 = 0x7277;

struct Filter {
    /// The id of the filter's program, if the filter is ours.
    our_program: Option<u32>,
    message: TcMessage,
}

impl Filter {
    fn is_ours(&self) -> bool {
        self.our_program.is_some()
    }

    fn handle(&self) -> u32 {
        self.message.header.handle.into()
    }
}

pub struct Clsact {
    pins: Pins,
    netlink: Netlink,
}

impl Clsact {
    pub fn open(pins: &Pins) -> Result<Self> {
        Ok(Self { pins: pins.clone(), netlink: Netlink::open(libc::NETLINK_ROUTE)? })
    }

    pub fn occupancy(&self, index: u32, side: Side) -> Result<Occupancy> {
        let filters = self.filters(index, side)?;
        let ours: Vec<_> = filters.iter().filter_map(|filter| filter.our_program).collect();
        Ok(Occupancy {
            ours: ours.first().copied(),
            is_first: ours.len() == 1 && filters[0].is_ours(),
            has_others: ours.len() < filters.len(),
        })
    }

    pub fn attach(
        &self,
        link: &Link,
        side: Side,
        program: &mut SchedClassifier,
        keeps_old: bool,
    ) -> Result<()> {
        self.add_qdisc(link)?;
        let filters = self.filters(link.index, side)?;
        let ours: Vec<_> = filters.iter().filter(|filter| filter.is_ours()).collect();
        let is_taken = |handle| ours.iter().any(|filter| filter.handle() == handle);
        // If we have two filters, the second is the old one, which an agent that was killed has already kept.
        let kept = ours.last().filter(|_| keeps_old);
        let replaced = ours.first().filter(|first| kept.is_none_or(|kept| kept.handle() != first.handle()));

        let is_in_place = replaced.is_some() && filters[0].is_ours();
        let attached = if is_in_place {
            let handle = filters[0].handle().into();
            let first =
                SchedClassifierLink::attached(&link.name, side.attach_type(), PRIORITY, handle, None)?;
            program.attach_to_link(first)
        } else {
            let handle = (FIRST_HANDLE..).find(|&handle| !is_taken(handle)).unwrap_or(FIRST_HANDLE).into();
            let options = TcAttachOptions::Netlink(NlOptions { priority: PRIORITY, handle, classid: None });
            program.attach_with_options(&link.name, side.attach_type(), options)
        };
        let attached =
            attached.context("cannot add a tc filter; another kind of filter may hold priority 1")?;
        // Dropping aya's link would delete the filter.
        std::mem::forget(program.take_link(attached)?);
        replaced.filter(|_| !is_in_place).map_or(Ok(()), |filter| self.delete(filter))
    }

    /// On the hooks that are `kept`, only our first filter stays.
    pub fn detach_all_but(&self, kept: &BTreeSet<(u32, BpfHook)>) -> Result<()> {
        for index in links::links()?.into_keys() {
            for side in [Side::Ingress, Side::Egress] {
                let staying = usize::from(kept.contains(&(index, BpfHook::Tc(side))));
                let filters = self.filters(index, side)?;
                let mut leaving = filters.iter().filter(|filter| filter.is_ours()).skip(staying);
                leaving.try_for_each(|filter| self.delete(filter))?;
            }
        }
        Ok(())
    }

    /// Deletes the qdiscs that we added and nobody uses. The kernel drops what a link sends while it adds or
    /// deletes a qdisc, so they stay through a change of backend.
    pub fn delete_qdiscs(&self) -> Result<()> {
        let is_marked = |index: &u32| self.pins.path(&qdisc_marker(*index)).exists();
        for index in links::links()?.into_keys().filter(is_marked) {
            let is_empty = self.filters(index, Side::Ingress)?.is_empty()
                && self.filters(index, Side::Egress)?.is_empty();
            if is_empty && self.qdisc(index)?.as_deref() == Some("clsact") {
                let request = Message::DelQueueDiscipline(request(index, TcHandle::CLSACT));
                self.netlink.change(&request).context("cannot delete our clsact qdisc")?;
            }
        }
        Ok(())
    }

    fn add_qdisc(&self, link: &Link) -> Result<()> {
        match self.qdisc(link.index)?.as_deref() {
            Some("clsact") => Ok(()),
            // An ingress qdisc would take our egress filter too, and run it on what arrives.
            Some(_) => bail!("another tool's ingress qdisc stands where clsact must"),
            None => {
                self.pins.mark(&qdisc_marker(link.index))?;
                qdisc_add_clsact(&link.name)
                    .context("cannot add a clsact qdisc; load sch_ingress and cls_bpf")
            }
        }
    }

    /// The kind of the qdisc that holds the link's ingress filters.
    fn qdisc(&self, index: u32) -> Result<Option<String>> {
        let found =
            self.netlink.dump_messages(&Message::GetQueueDiscipline(TcMessage::default()), |answer| {
                let Some(Message::NewQueueDiscipline(qdisc)) = answer else { return None };
                let is_wanted = qdisc.header.index == index as i32 && qdisc.header.parent == TcHandle::CLSACT;
                qdisc.attributes.into_iter().find_map(|attribute| match attribute {
                    TcAttribute::Kind(kind) if is_wanted => Some(kind),
                    _ => None,
                })
            });
        Ok(found.context("cannot list the qdiscs")?.pop())
    }

    /// Lists a hook's filters in the order that they run.
    fn filters(&self, index: u32, side: Side) -> Result<Vec<Filter>> {
        let minor = if side == Side::Ingress { TcHandle::MIN_INGRESS } else { TcHandle::MIN_EGRESS };
        let request = Message::GetTrafficFilter(request(index, TcHandle { minor, ..TcHandle::CLSACT }));
        let found = self.netlink.dump_messages(&request, |answer| match answer {
            // Each priority starts with an entry for itself.
            Some(Message::NewTrafficFilter(message)) if message.header.handle == TcHandle::UNSPEC => None,
            Some(Message::NewTrafficFilter(message)) => {
                Some(Filter { our_program: our_program(&message, side), message })
            }
            _ => Some(Filter { our_program: None, message: TcMessage::default() }),
        });
        found.context("cannot list the tc filters")
    }

    fn delete(&self, filter: &Filter) -> Result<()> {
        let mut request = TcMessage::default();
        request.header = filter.message.header.clone();
        self.netlink.change(&Message::DelTrafficFilter(request)).context("cannot delete our tc filter")
    }
}

fn our_program(filter: &TcMessage, side: Side) -> Option<u32> {
    let (mut id, mut is_ours) = (None, false);
    for attribute in &filter.attributes {
        let TcAttribute::Options(options) = attribute else { continue };
        for option in options {
            match option {
                TcOption::Bpf(TcFilterBpfOption::ProgId(found)) => id = Some(*found),
                TcOption::Bpf(TcFilterBpfOption::ProgName(name)) => is_ours = name == side.program(),
                _ => {}
            }
        }
    }
    id.filter(|_| is_ours)
}

fn request(index: u32, parent: TcHandle) -> TcMessage {
    let mut request = TcMessage::with_index(index as i32);
    request.header.parent = parent;
    request
}

/// An empty folder that says that we added the link's qdisc, and so may delete it.
fn qdisc_marker(index: u32) -> String {
    format!("qdisc_{index}")
}
