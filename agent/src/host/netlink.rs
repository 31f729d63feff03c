//! Blocking netlink requests, for the threads that have no async runtime.

use std::io;

use netlink_packet_core::{
    ErrorBuffer, NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR,
    NetlinkBuffer, NetlinkDeserializable, NetlinkHeader, NetlinkSerializable,
};
use nix::sys::socket::{setsockopt, sockopt};
use rtnetlink::sys::Socket;

const HEADER_LENGTH: usize = size_of::<libc::nlmsghdr>();
/// The kernel fills a dump's datagrams up to 32 KiB.
const DATAGRAM_LENGTH: usize = 64 << 10;
const MAX_DUMP_ATTEMPTS: usize = 10;

pub struct Netlink(Socket);

impl Netlink {
    pub fn open(protocol: i32) -> io::Result<Self> {
        let socket = Socket::new(protocol as isize)?;
        // An error need not quote the whole request.
        socket.set_cap_ack(true)?;
        Ok(Self(socket))
    }

    /// Requests a dump, and returns what `parse` makes of each answer's type and payload.
    pub fn dump<T>(
        &self,
        kind: u16,
        payload: &[u8],
        parse: impl Fn(u16, &[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        for _ in 0..MAX_DUMP_ATTEMPTS {
            self.0.send(&message(kind, NLM_F_DUMP, payload), 0)?;
            if let Some(found) = self.read_dump(&parse)? {
                return Ok(found);
            }
        }
        Err(io::Error::other("the kernel's state kept changing while we read it"))
    }

    /// Runs [`Self::dump`] with a library's message type. An answer that the library cannot decode is `None`.
    pub fn dump_messages<M, T>(
        &self,
        request: &M,
        parse: impl Fn(Option<M>) -> Option<T>,
    ) -> io::Result<Vec<T>>
    where
        M: NetlinkSerializable + NetlinkDeserializable,
    {
        self.dump(request.message_type(), &serialize(request), |kind, payload| {
            parse(deserialize(kind, payload))
        })
    }

    pub fn make_room(&self, bytes: usize) -> io::Result<()> {
        Ok(setsockopt(&self.0, sockopt::RcvBufForce, &bytes)?)
    }

    /// What the kernel has sent unasked, less what did not fit.
    pub fn notifications<M: NetlinkDeserializable>(&self) -> io::Result<Vec<M>> {
        let mut found = Vec::new();
        self.drain(|message| found.extend(deserialize(message.message_type(), message.payload())))?;
        Ok(found)
    }

    /// Sends a request, and returns the payload of its one answer.
    pub fn ask(&self, kind: u16, payload: &[u8]) -> io::Result<Vec<u8>> {
        self.0.send(&message(kind, 0, payload), 0)?;
        let datagram = self.receive(0)?;
        let answer = split(&datagram).next().ok_or(io::ErrorKind::InvalidData)?;
        failure(&answer).map(|()| answer.payload().into())
    }

    /// Runs [`Self::ask`] with a library's message type. The answer has the type `kind`.
    pub fn ask_message<M: NetlinkSerializable + NetlinkDeserializable>(
        &self,
        request: &M,
        kind: u16,
    ) -> io::Result<Option<M>> {
        Ok(deserialize(kind, &self.ask(request.message_type(), &serialize(request))?))
    }

    pub fn change(&self, request: &impl NetlinkSerializable) -> io::Result<()> {
        self.transact(message(request.message_type(), 0, &serialize(request)))
    }

    /// Sends `messages` in one datagram, which is what makes an nftables batch one transaction. The
    /// kernel handles it before `send` returns, so with acknowledgements off, silence is success.
    pub fn transact(&self, mut messages: Vec<u8>) -> io::Result<()> {
        let mut rest = &mut messages[..];
        while let Ok(mut message) = NetlinkBuffer::new_checked(&mut *rest) {
            message.set_flags(message.flags() & !NLM_F_ACK);
            let length = (message.length() as usize).next_multiple_of(4).min(rest.len());
            rest = &mut rest[length..];
        }
        setsockopt(&self.0, sockopt::SndBufForce, &(messages.len() + DATAGRAM_LENGTH))?;
        self.0.send(&messages, 0)?;

        let mut first_error = None;
        self.drain(|answer| first_error = first_error.take().or(failure(answer).err()))?;
        first_error.map_or(Ok(()), Err)
    }

    fn drain(&self, mut read: impl FnMut(&NetlinkBuffer<&[u8]>)) -> io::Result<()> {
        loop {
            match self.receive(libc::MSG_DONTWAIT) {
                Ok(datagram) => split(&datagram).for_each(|message| read(&message)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                // More messages came than fit in the socket. The first of them are still to be read.
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Reads a dump to its end. Returns `None` if a change made it inconsistent.
    fn read_dump<T>(&self, parse: &impl Fn(u16, &[u8]) -> Option<T>) -> io::Result<Option<Vec<T>>> {
        let (mut found, mut is_intact) = (Vec::new(), true);
        loop {
            for answer in split(&self.receive(0)?) {
                failure(&answer)?;
                is_intact &= answer.flags() & NLM_F_DUMP_INTR == 0;
                if answer.message_type() == NLMSG_DONE {
                    return Ok(is_intact.then_some(found));
                }
                found.extend(parse(answer.message_type(), answer.payload()));
            }
        }
    }

    fn receive(&self, flags: i32) -> io::Result<Vec<u8>> {
        let mut datagram = Vec::with_capacity(DATAGRAM_LENGTH);
        self.0.recv(&mut datagram, flags)?;
        Ok(datagram)
    }
}

fn deserialize<M: NetlinkDeserializable>(kind: u16, payload: &[u8]) -> Option<M> {
    let mut header = NetlinkHeader::default();
    header.message_type = kind;
    M::deserialize(&header, payload).ok()
}

fn serialize(request: &impl NetlinkSerializable) -> Vec<u8> {
    let mut payload = vec![0; request.buffer_len()];
    request.serialize(&mut payload);
    payload
}

fn message(kind: u16, flags: u16, payload: &[u8]) -> Vec<u8> {
    let mut message = NetlinkBuffer::new([&[0; HEADER_LENGTH], payload].concat());
    message.set_length((HEADER_LENGTH + payload.len()) as u32);
    message.set_message_type(kind);
    message.set_flags(NLM_F_REQUEST | flags);
    message.into_inner()
}

fn split(mut datagram: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    std::iter::from_fn(move || {
        let message = NetlinkBuffer::new_checked(datagram).ok()?;
        datagram = datagram.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

/// Both an error and the end of a dump start with an error number, which may be 0.
fn failure(answer: &NetlinkBuffer<&[u8]>) -> io::Result<()> {
    if !matches!(answer.message_type(), NLMSG_ERROR | NLMSG_DONE) {
        return Ok(());
    }
    match ErrorBuffer::new_checked(answer.payload()).ok().and_then(|error| error.code()) {
        Some(code) => Err(io::Error::from_raw_os_error(-code.get())),
        None => Ok(()),
    }
}
