//! Real sockets between hosts. One thread holds both ends, so nothing runs in the background.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use socket2::{Domain, Protocol, Socket, Type};

use crate::drops::gets_through;
use crate::host::Host;
use crate::{PATIENCE, packets};

/// How long we wait for what should never come.
pub const SILENCE: Duration = Duration::from_millis(250);
/// How long we wait for what should come.
pub const ARRIVAL: Duration = Duration::from_secs(10);

/// The mark of a socket that can send no more.
const DEAD_END: u32 = 0xdead;

pub fn ip(text: &str) -> IpAddr {
    text.parse().expect(text)
}

pub fn at(address: &str, port: u16) -> SocketAddr {
    (ip(address), port).into()
}

fn wait_for(is_expected: bool) -> Duration {
    if is_expected { ARRIVAL } else { SILENCE }
}

fn anywhere(like: SocketAddr, port: u16) -> SocketAddr {
    (if like.is_ipv6() { IpAddr::from(Ipv6Addr::UNSPECIFIED) } else { Ipv4Addr::UNSPECIFIED.into() }, port)
        .into()
}

impl Host {
    pub fn socket(&self, local: SocketAddr, kind: Type, protocol: u8) -> Socket {
        let protocol = Protocol::from(i32::from(protocol));
        let socket = self.enter(|| Socket::new(Domain::for_address(local), kind, Some(protocol))).unwrap();
        // With it, the kernel could also give two UDP sockets the same ephemeral port.
        socket.set_reuse_address(local.port() != 0).unwrap();
        if local.is_ipv6() && kind != Type::RAW {
            socket.set_only_v6(true).unwrap();
        }
        socket
            .bind(&local.into())
            .unwrap_or_else(|error| panic!("{}: cannot bind {local}: {error}", self.name));
        socket
    }

    pub fn udp(&self, address: &str, port: u16) -> Datagrams {
        Datagrams(self.socket(at(address, port), Type::DGRAM, packets::UDP).into())
    }

    /// Sends and receives the payloads of one IP protocol. Over IPv4, what it receives has its header.
    pub fn raw(&self, address: &str, protocol: u8) -> Datagrams {
        Datagrams(self.socket(at(address, 0), Type::RAW, protocol).into())
    }

    /// A flow to `server`, which gets a socket for it.
    pub fn dial<'a>(&'a self, server: &'a Self, address: &str, port: u16) -> Dial<'a> {
        let to = at(address, port);
        Dial {
            client: self,
            server,
            from: anywhere(to, 0),
            to,
            listens_at: anywhere(to, port),
            protocol: packets::TCP,
        }
    }

    /// Whether one echo request is answered. Unless that `is_expected`, its loss must be counted as a drop.
    #[track_caller]
    pub fn pings(&self, address: &str, is_expected: bool) -> bool {
        let to = at(address, 0);
        self.set("ipv4/ping_group_range", "0 0");
        let (protocol, request) = if to.is_ipv6() { (packets::ICMPV6, 128) } else { (packets::ICMP, 8) };
        let socket = Datagrams(self.socket(anywhere(to, 0), Type::DGRAM, protocol).into());
        let attempt = || {
            socket.0.send_to(&[request, 0, 0, 0, 0, 0, 0, 1], to).is_ok()
                && socket.receive(is_expected).is_some()
        };
        if is_expected { attempt() } else { gets_through(attempt) }
    }

    /// Connects with one SYN, even if this thread is held up for longer than the kernel would wait.
    fn knock(&self, socket: &Socket, to: SocketAddr) -> io::Result<()> {
        let dead_end = format!("rule add fwmark {DEAD_END} prohibit");
        self.has_dead_end.call_once(|| drop(self.sh(&format!("ip -4 {dead_end}; ip -6 {dead_end}"))));
        socket.set_nonblocking(true)?;
        let started = socket.connect(&to.into());
        socket.set_mark(DEAD_END)?;
        if started.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::EINPROGRESS)) {
            std::thread::sleep(SILENCE);
            // A second SYN that has met the dead end shows only that the first got no answer.
            let refusal =
                socket.take_error()?.filter(|error| error.kind() != io::ErrorKind::PermissionDenied);
            return socket
                .peer_addr()
                .map(drop)
                .map_err(|_| refusal.unwrap_or(io::ErrorKind::TimedOut.into()));
        }
        started
    }

    /// Whether a server that is already there accepts a connection. It sends at most one SYN.
    pub fn reaches(&self, address: &str, port: u16) -> bool {
        self.enter(|| TcpStream::connect_timeout(&at(address, port), 2 * SILENCE)).is_ok()
    }

    /// A server that is already there must accept a connection, however slow the machine is.
    #[track_caller]
    pub fn assert_reaches(&self, address: &str, port: u16) {
        let connected = self.enter(|| TcpStream::connect_timeout(&at(address, port), ARRIVAL));
        connected.unwrap_or_else(|error| panic!("{} to {address} port {port}: {error}", self.name));
    }

    /// Whether one SYN to a server that is already there gets no answer, and a firewall counts it as a drop.
    #[track_caller]
    pub fn is_kept_from(&self, address: &str, port: u16) -> bool {
        let to = at(address, port);
        !gets_through(|| self.knock(&self.socket(anywhere(to, 0), Type::STREAM, packets::TCP), to).is_ok())
    }

    /// The samples that a Prometheus on this host's loopback gives, if it is up.
    pub fn query_prometheus(&self, query: &str) -> Vec<serde_json::Value> {
        let encoded: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let (_, body) = self.http_get(9090, &format!("/api/v1/query?query={encoded}")).unwrap_or_default();
        let answer: serde_json::Value = serde_json::from_str(&body).unwrap_or_default();
        answer["data"]["result"].as_array().cloned().unwrap_or_default()
    }

    /// The status and the body, from a server on this host's loopback.
    pub fn http_get(&self, port: u16, path: &str) -> Option<(u16, String)> {
        let mut stream = self.enter(|| TcpStream::connect((Ipv4Addr::LOCALHOST, port))).ok()?;
        stream.set_read_timeout(Some(PATIENCE)).ok()?;
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).ok()?;
        let response = io::read_to_string(stream).ok()?;
        Some((response.split(' ').nth(1)?.parse().ok()?, response.split_once("\r\n\r\n")?.1.into()))
    }
}

pub struct Datagrams(pub UdpSocket);

impl Datagrams {
    #[track_caller]
    pub fn send(&self, payload: &[u8], to: SocketAddr) {
        self.0.send_to(payload, to).unwrap();
    }

    pub fn receive(&self, is_expected: bool) -> Option<(Vec<u8>, SocketAddr)> {
        self.receive_within(wait_for(is_expected))
    }

    pub fn receive_within(&self, wait: Duration) -> Option<(Vec<u8>, SocketAddr)> {
        let mut buffer = vec![0; 16384];
        self.0.set_read_timeout(Some(wait)).unwrap();
        let (length, from) = self.0.recv_from(&mut buffer).ok()?;
        buffer.truncate(length);
        Some((buffer, from))
    }

    /// Returns the sender's address as `other` saw it.
    #[track_caller]
    pub fn assert_reaches(&self, other: &Self, to: SocketAddr) -> SocketAddr {
        self.send(b"hello", to);
        let (payload, from) = other.receive(true).unwrap_or_else(|| panic!("a datagram to {to} was lost"));
        assert!(payload.ends_with(b"hello"));
        from
    }

    /// The datagram must be counted as dropped, and must not arrive.
    #[track_caller]
    pub fn assert_misses(&self, other: &Self, to: SocketAddr) {
        let arrives = gets_through(|| {
            // The sender is told if its own node's nftables drops it.
            if let Err(error) = self.0.send_to(b"hello", to) {
                assert_eq!(error.kind(), io::ErrorKind::PermissionDenied);
            }
            other.receive(false).is_some()
        });
        assert!(!arrives, "a datagram to {to} got in");
    }
}

#[derive(Clone, Copy)]
#[must_use]
pub struct Dial<'a> {
    client: &'a Host,
    server: &'a Host,
    from: SocketAddr,
    to: SocketAddr,
    listens_at: SocketAddr,
    protocol: u8,
}

impl Dial<'_> {
    pub fn from(self, address: &str, port: u16) -> Self {
        Self { from: at(address, port), ..self }
    }

    /// The server listens on another port than the one dialled.
    pub fn translated_to(self, server_port: u16) -> Self {
        Self { listens_at: anywhere(self.to, server_port), ..self }
    }

    pub fn listening_on(self, address: &str) -> Self {
        Self { listens_at: at(address, self.listens_at.port()), ..self }
    }

    pub fn over(self, protocol: u8) -> Self {
        Self { protocol, ..self }
    }

    /// Over TCP or SCTP.
    pub fn connect(self, is_expected: bool) -> Option<Connection> {
        let listener = self.server.socket(self.listens_at, Type::STREAM, self.protocol);
        listener.listen(1).unwrap();
        let client = self.client.socket(self.from, Type::STREAM, self.protocol);
        let connected = match is_expected {
            true => client.connect_timeout(&self.to.into(), ARRIVAL),
            false => self.client.knock(&client, self.to),
        };
        match connected {
            Err(error) if error.kind() == io::ErrorKind::TimedOut => return None,
            connected => connected.unwrap_or_else(|error| panic!("{}: {error}", self.describe())),
        }
        listener.set_read_timeout(Some(ARRIVAL)).unwrap();
        let (server, _) = listener.accept().expect("the handshake completes");
        // Closing with a reset leaves nothing to be sent again later, which keeps counts exact.
        [&client, &server].into_iter().for_each(|end| end.set_linger(Some(Duration::ZERO)).unwrap());
        Some(Connection { client: client.into(), server: server.into(), _listener: listener })
    }

    #[track_caller]
    pub fn open(self) -> Connection {
        self.connect(true).unwrap_or_else(|| panic!("{} is closed", self.describe()))
    }

    /// Data goes each way.
    #[track_caller]
    pub fn assert_open(self) {
        if self.protocol == packets::UDP {
            let (client, server) = self.datagram_ends();
            let from = client.assert_reaches(&server, self.to);
            server.assert_reaches(&client, from);
        } else {
            self.open().assert_alive();
        }
    }

    /// Sends one packet, which must be counted as dropped, and get no answer at all.
    #[track_caller]
    pub fn assert_closed(self) {
        if self.protocol == packets::UDP {
            let (client, server) = self.datagram_ends();
            client.assert_misses(&server, self.to);
        } else {
            assert!(!gets_through(|| self.connect(false).is_some()), "{} is open", self.describe());
        }
    }

    /// The client's and the server's. The server answers from the address dialled, if it has it.
    pub fn datagram_ends(self) -> (Datagrams, Datagrams) {
        let is_direct = self.server.enter(|| UdpSocket::bind((self.to.ip(), 0)).is_ok());
        let local = if is_direct { (self.to.ip(), self.listens_at.port()).into() } else { self.listens_at };
        let bind = |host: &Host, local| Datagrams(host.socket(local, Type::DGRAM, packets::UDP).into());
        (bind(self.client, self.from), bind(self.server, local))
    }

    fn describe(&self) -> String {
        format!("{} to {} over protocol {}", self.client.name, self.to, self.protocol)
    }
}

pub struct Connection {
    pub client: TcpStream,
    pub server: TcpStream,
    _listener: Socket,
}

impl Connection {
    /// The client speaks first.
    #[track_caller]
    pub fn assert_alive(&self) {
        assert!(carries(&self.client, &self.server, true), "the client's data was lost");
        assert!(carries(&self.server, &self.client, true), "the server's data was lost");
    }

    /// Each end sends a FIN, and the other gets it.
    #[track_caller]
    pub fn assert_closes(self, client_first: bool) {
        let mut ends = [&self.server, &self.client];
        ends.rotate_left(client_first.into());
        for (from, mut to) in [(ends[0], ends[1]), (ends[1], ends[0])] {
            from.shutdown(Shutdown::Write).unwrap();
            to.set_read_timeout(Some(ARRIVAL)).unwrap();
            assert_eq!(to.read(&mut [0]).expect("the FIN arrives"), 0);
        }
    }

    #[track_caller]
    pub fn assert_transfers(&self, length: usize) {
        let data: Vec<_> = (0..length).map(|index| (index % 251) as u8).collect();
        for (mut from, mut to) in [(&self.client, &self.server), (&self.server, &self.client)] {
            let mut received = vec![0; length];
            to.set_read_timeout(Some(ARRIVAL)).unwrap();
            from.set_write_timeout(Some(ARRIVAL)).unwrap();
            std::thread::scope(|scope| {
                let data = &data;
                scope.spawn(move || from.write_all(data));
                to.read_exact(&mut received).expect("the transfer completes");
            });
            assert!(received == data);
        }
    }
}

/// Unless the byte `is_expected`, its loss must be counted as a drop.
#[track_caller]
pub fn carries(mut from: &TcpStream, mut to: &TcpStream, is_expected: bool) -> bool {
    to.set_read_timeout(Some(wait_for(is_expected))).unwrap();
    let mut attempt = || from.write_all(b"!").is_ok() && to.read_exact(&mut [0]).is_ok();
    if is_expected { attempt() } else { gets_through(attempt) }
}
