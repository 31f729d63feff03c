//! Whether a new connection to the API server can be made.

use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

const TIMEOUT: Duration = Duration::from_secs(1);
pub const ATTEMPTS: usize = 3;
/// After a link's reset, its switch port may need this long to forward again, as for spanning tree.
const RECOVERY: Duration = Duration::from_secs(35);

/// An address at which the API server has just answered.
pub struct Probe(pub SocketAddr);

impl Probe {
    pub fn find(host_and_port: &str) -> Option<Self> {
        host_and_port.to_socket_addrs().ok()?.take(ATTEMPTS).map(Self).find(Self::connects)
    }

    pub fn still_connects(&self) -> bool {
        (0..ATTEMPTS).any(|_| {
            let (started, connects) = (Instant::now(), self.connects());
            // A refusal comes at once, and a Service may be between endpoints.
            if !connects {
                std::thread::sleep((TIMEOUT / 4).saturating_sub(started.elapsed()));
            }
            connects
        })
    }

    pub fn connects_after_a_reset(&self) -> bool {
        let deadline = Instant::now() + RECOVERY;
        while Instant::now() < deadline {
            if self.still_connects() {
                return true;
            }
        }
        false
    }

    fn connects(&self) -> bool {
        TcpStream::connect_timeout(&self.0, TIMEOUT).is_ok()
    }
}
