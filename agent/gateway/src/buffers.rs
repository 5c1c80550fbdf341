//! Counts the watch events that are held for each guest, and bounds them for the guest and for the node.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// An event up to this size is always gathered. A guest has only so many connections.
const SMALL_BYTES: usize = 32 << 10;
pub(crate) const GUEST_BYTES: usize = 4 << 20;
const NODE_BYTES: usize = 8 << 20;
/// The largest object that etcd stores by default.
const LARGE_EVENT_BYTES: usize = 3 << 19;

/// One guest's account.
#[derive(Default)]
pub(crate) struct Buffers {
    node: Arc<AtomicUsize>,
    own: AtomicUsize,
    /// The events that found no room, and are passed on as the guest reads.
    streaming: AtomicUsize,
}

impl Buffers {
    pub(crate) fn new(node: Arc<AtomicUsize>) -> Arc<Self> {
        Arc::new(Self { node, ..Self::default() })
    }

    pub(crate) fn held_bytes(&self) -> usize {
        self.own.load(Relaxed)
    }

    /// About how much is on its way to the guest.
    pub(crate) fn incoming_bytes(&self) -> usize {
        self.held_bytes() + self.streaming.load(Relaxed) * LARGE_EVENT_BYTES
    }
}

/// The bytes of one event, which count until they are dropped.
pub(crate) struct Buffer {
    bytes: Vec<u8>,
    account: Arc<Buffers>,
}

impl Buffer {
    pub(crate) fn new(account: Arc<Buffers>) -> Self {
        Self { bytes: Vec::new(), account }
    }

    /// Adds `data`, and returns whether there is room for more.
    pub(crate) fn extend(&mut self, data: &[u8]) -> bool {
        self.bytes.extend_from_slice(data);
        let add = |count: &AtomicUsize| count.fetch_add(data.len(), Relaxed) + data.len();
        let (own, node) = (add(&self.account.own), add(&self.account.node));
        self.bytes.len() <= SMALL_BYTES || (own <= GUEST_BYTES && node <= NODE_BYTES)
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.account.own.fetch_sub(self.bytes.len(), Relaxed);
        self.account.node.fetch_sub(self.bytes.len(), Relaxed);
    }
}

/// An event that is being passed on in parts.
pub(crate) struct Streaming(Arc<Buffers>);

impl Streaming {
    pub(crate) fn new(account: Arc<Buffers>) -> Self {
        account.streaming.fetch_add(1, Relaxed);
        Self(account)
    }
}

impl Drop for Streaming {
    fn drop(&mut self) {
        self.0.streaming.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guests_share_the_nodes_room_and_a_small_event_always_fits() {
        let node = Arc::<AtomicUsize>::default();
        let mut buffers = [(); 4].map(|()| Buffer::new(Buffers::new(node.clone())));
        let sizes = [GUEST_BYTES + 1, GUEST_BYTES - 1, SMALL_BYTES + 1, SMALL_BYTES];
        let fits: Vec<_> = buffers.iter_mut().zip(sizes).map(|(buffer, size)| buffer.extend(&vec![0; size])).collect();
        assert_eq!(fits, [false, true, false, true]);
        drop(buffers);
        assert_eq!(node.load(Relaxed), 0);
    }
}
