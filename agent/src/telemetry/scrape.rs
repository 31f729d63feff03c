//! Sharing renderings of the metrics among clients, so that many cost little more than one.

use std::sync::{Arc, Weak};
use std::time::Instant;

use anyhow::Result;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};

use super::metrics;
use super::status_store::StatusStore;

/// How many renderings may wait in memory for slow readers.
const MAX_RENDERINGS: usize = 4;

#[derive(Clone)]
pub struct Scraper {
    status: StatusStore,
    room: Arc<Semaphore>,
    /// The newest rendering. It is locked while the next is made.
    latest: Arc<Mutex<Weak<Rendering>>>,
}

struct Rendering {
    started: Instant,
    text: String,
    _room: OwnedSemaphorePermit,
}

/// Keeps a rendering until it has been sent.
pub struct Body(Arc<Rendering>);

impl AsRef<[u8]> for Body {
    fn as_ref(&self) -> &[u8] {
        self.0.text.as_bytes()
    }
}

impl Scraper {
    pub fn new(status: StatusStore) -> Self {
        Self { status, room: Semaphore::new(MAX_RENDERINGS).into(), latest: Arc::default() }
    }

    /// One rendering is made at a time, and all who asked before it started share it.
    pub async fn scrape(self) -> Result<Body> {
        let asked = Instant::now();
        let mut latest = self.latest.lock_owned().await;
        if let Some(fresh) = latest.upgrade().filter(|rendering| rendering.started > asked) {
            return Ok(Body(fresh));
        }
        let room = self.room.acquire_owned().await?;
        let render = move || {
            let started = Instant::now();
            let text = metrics::render(self.status.read()?)?;
            let rendering = Arc::new(Rendering { started, text, _room: room });
            *latest = Arc::downgrade(&rendering);
            Ok(Body(rendering))
        };
        tokio::task::spawn_blocking(render).await?
    }
}
