//! Whether a new connection to the API server can be made.

use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

const TIMEOUT: Duration = Duration::from_secs(1);
const ATTEMPTS: usize = 3;
/// After a link's reset, its switch port may need this long to forward again, as for spanning tree.
const RECOVERY: Duration = Duration::from_secs(35);

/// An address of `host_and_port` at which the API server answers now.
pub fn find_server(host_and_port: &str) -> Option<SocketAddr> {
    host_and_port.to_socket_addrs().ok()?.take(ATTEMPTS).find(connects)
}

pub fn is_out_of_reach(host_and_port: &str) -> bool {
    (0..ATTEMPTS).all(|_| find_server(host_and_port).is_none())
}

/// A link that our XDP program has made its driver reset gets more time, as that is no fault of the policy.
pub fn still_connects(server: SocketAddr, is_after_reset: bool) -> bool {
    let deadline = Instant::now() + if is_after_reset { RECOVERY } else { Duration::ZERO };
    let mut attempts = 0;
    while attempts < ATTEMPTS || Instant::now() < deadline {
        let started = Instant::now();
        if connects(&server) {
            return true;
        }
        // A refusal comes at once, and a Service may be between endpoints.
        std::thread::sleep((TIMEOUT / 4).saturating_sub(started.elapsed()));
        attempts += 1;
    }
    false
}

fn connects(server: &SocketAddr) -> bool {
    TcpStream::connect_timeout(server, TIMEOUT).is_ok()
}
