//! The open connections, and the choice of one to close at the limit.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Instant;

use tokio_util::sync::CancellationToken;

/// In the order in which connections are evicted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Activity {
    /// It has sent no request since it connected at this time.
    Connected(Instant),
    /// Its last request was answered at this time.
    Idle(Instant),
    /// It waits for the result of a request.
    Busy,
}

pub(super) struct Client {
    pub address: SocketAddr,
    pub activity: Cell<Activity>,
    pub eviction: CancellationToken,
}

#[derive(Default)]
pub(super) struct ClientTable(Vec<Rc<Client>>);

impl ClientTable {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// Returns the new client, and the one that it replaces if there are `max_clients` already.
    ///
    /// An HMI that restarts leaves a half-open connection behind, so refusing the new one would lock
    /// it out. The host with the most connections loses one, so a host that leaks connections
    /// displaces no other.
    pub(super) fn add_client(
        &mut self,
        address: SocketAddr,
        max_clients: usize,
    ) -> (Rc<Client>, Option<Rc<Client>>) {
        let evicted = (self.0.len() >= max_clients).then(|| {
            let mut counts_by_host = HashMap::from([(address.ip(), 1)]);
            for client in &self.0 {
                *counts_by_host.entry(client.address.ip()).or_default() += 1;
            }
            let index = (0..self.0.len()).min_by_key(|index| {
                let client = &self.0[*index];
                (
                    Reverse(counts_by_host[&client.address.ip()]),
                    client.activity.get(),
                )
            })?;
            self.0[index].eviction.cancel();
            Some(self.0.remove(index))
        });
        let client = Rc::new(Client {
            address,
            activity: Cell::new(Activity::Connected(Instant::now())),
            eviction: CancellationToken::new(),
        });
        self.0.push(client.clone());
        (client, evicted.flatten())
    }

    pub(super) fn remove_client(&mut self, client: &Rc<Client>) {
        self.0.retain(|other| !Rc::ptr_eq(other, client));
    }
}
