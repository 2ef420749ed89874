//! Which server each endpoint last connected to, so that two names for one server can be found
//! without a DNS query. An endpoint is spelt as `Address::endpoint` spells it.
//!
//! In plain TCP a server does not learn the name that was dialled, so one socket address is one
//! server. Under TLS a load balancer can choose the server by that name (SNI). Two TLS endpoints
//! at one address therefore count as one server only after a message that was published to one has
//! arrived from the other, as its record id proves.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use parking_lot::Mutex;

/// For each list. An entry holds at most two host names, so the registry stays under 512 KiB.
const MAX_ENTRIES: usize = 256;
const TCP_LISTEN_STATE: &str = "0A";

static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    identities: VecDeque::new(),
    id_prefixes: VecDeque::new(),
    proven_aliases: VecDeque::new(),
});
static VERSION: AtomicU64 = AtomicU64::new(0);

/// Each list has its oldest entry first.
struct Registry {
    identities: VecDeque<(String, ServerIdentity)>,
    /// An endpoint, and the output name and epoch that begin the record ids published to it.
    id_prefixes: VecDeque<(String, String)>,
    /// The endpoint that a message was published to, and the one that it arrived from.
    proven_aliases: VecDeque<(String, String)>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum ServerIdentity {
    /// An address that has one server, whatever name is dialled.
    Socket(SocketAddr),
    /// An address that may have a different server for each name.
    TlsSocket(SocketAddr),
    /// A unique id that the server announced.
    Announced(String),
}

impl ServerIdentity {
    /// For a connection to `peer`. It does no network or disk I/O.
    pub(crate) fn from_peer(peer: SocketAddr, is_tls: bool) -> Self {
        match is_tls {
            true => Self::TlsSocket(canonicalize_address(peer)),
            false => Self::Socket(canonicalize_address(peer)),
        }
    }
}

impl Registry {
    fn find_identity(&self, endpoint: &str) -> Option<&ServerIdentity> {
        self.identities
            .iter()
            .find_map(|(name, identity)| (name == endpoint).then_some(identity))
    }
}

/// Call it on connecting, before any message is sent or received.
pub(crate) fn record_connection(endpoint: &str, identity: ServerIdentity) {
    let mut registry = REGISTRY.lock();
    if registry.find_identity(endpoint) != Some(&identity) {
        registry.identities.retain(|(name, _)| name != endpoint);
        push_bounded(&mut registry.identities, (endpoint.to_owned(), identity));
        VERSION.fetch_add(1, Release);
    }
}

/// Changes whenever `is_same_server` may give another result.
pub(crate) fn get_version() -> u64 {
    VERSION.load(Acquire)
}

/// Whether connections have shown that both endpoints lead to one server.
pub(crate) fn is_same_server(published_to: &str, received_from: &str) -> bool {
    use ServerIdentity::{Socket, TlsSocket};
    let registry = REGISTRY.lock();
    match [published_to, received_from].map(|endpoint| registry.find_identity(endpoint)) {
        [Some(TlsSocket(one)), Some(TlsSocket(other))] => {
            let is_pair =
                |(to, from): &(String, String)| to == published_to && from == received_from;
            one == other && registry.proven_aliases.iter().any(is_pair)
        }
        // The gateway's own TLS listener, which ignores the name.
        [Some(TlsSocket(one)), Some(Socket(other))] => one == other,
        [Some(one), Some(other)] => one == other,
        _ => false,
    }
}

/// Watches the record ids on one TLS connection for proof that two endpoints are one server.
pub struct RecordIdObserver {
    endpoint: String,
    /// Avoids locking the registry for all but the first id of a run.
    last_published_prefix: String,
}

impl RecordIdObserver {
    pub fn new(endpoint: String) -> Self {
        Self {
            endpoint,
            last_published_prefix: String::new(),
        }
    }

    pub(crate) fn record_published_id(&mut self, record_id: &str) {
        let prefix = strip_sequence(record_id);
        if prefix != self.last_published_prefix {
            prefix.clone_into(&mut self.last_published_prefix);
            let id_prefixes = &mut REGISTRY.lock().id_prefixes;
            // A config change can move an output, and its epoch, to another server.
            id_prefixes.retain(|(_, known)| known != prefix);
            push_bounded(id_prefixes, (self.endpoint.clone(), prefix.to_owned()));
        }
    }

    pub(crate) fn record_received_id(&self, record_id: &str) {
        let (mut registry, prefix) = (REGISTRY.lock(), strip_sequence(record_id));
        let Some((published_to, _)) = registry.id_prefixes.iter().find(|(_, it)| it == prefix)
        else {
            return;
        };
        let alias = (published_to.clone(), self.endpoint.clone());
        if !registry.proven_aliases.contains(&alias) {
            push_bounded(&mut registry.proven_aliases, alias);
            VERSION.fetch_add(1, Release);
        }
    }
}

/// From `cloud-5f1c9a0b7e3d2c41-17` to the output's name and its random epoch.
fn strip_sequence(record_id: &str) -> &str {
    record_id
        .rsplit_once('-')
        .map_or(record_id, |(prefix, _)| prefix)
}

fn push_bounded<T>(entries: &mut VecDeque<T>, entry: T) {
    if entries.len() >= MAX_ENTRIES {
        entries.pop_front();
    }
    entries.push_back(entry);
}

/// All of this host's addresses are one if a socket listens on all of them at that port. Otherwise
/// each can have its own server.
fn canonicalize_address(address: SocketAddr) -> SocketAddr {
    let (ip, port) = (address.ip().to_canonical(), address.port());
    if is_local_address(ip) && has_wildcard_listener(port) {
        return (Ipv4Addr::UNSPECIFIED, port).into();
    }
    match ip {
        // `localhost` names both.
        IpAddr::V6(ip) if ip.is_loopback() => (Ipv4Addr::LOCALHOST, port).into(),
        IpAddr::V6(_) => address,
        IpAddr::V4(ip) => (ip, port).into(),
    }
}

/// Connecting a UDP socket sends nothing, and picks the source address. That is the destination
/// itself exactly if this host has it.
fn is_local_address(ip: IpAddr) -> bool {
    let find_source_ip = || {
        let socket = UdpSocket::bind(if ip.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
        socket.connect((ip, 1))?;
        socket.local_addr().map(|source| source.ip())
    };
    ip.is_loopback() || ip.is_unspecified() || find_source_ip().is_ok_and(|source| source == ip)
}

/// The kernel lists listening sockets first, as `index: address:port peer state ...` in hex.
fn has_wildcard_listener(port: u16) -> bool {
    let port_suffix = format!(":{port:04X}");
    let is_wildcard = |line: String| {
        let local = line.split_whitespace().nth(1).unwrap_or_default();
        local
            .strip_suffix(&port_suffix)
            .is_some_and(|ip| ip.bytes().all(|digit| digit == b'0'))
    };
    let tables = ["/proc/self/net/tcp", "/proc/self/net/tcp6"]
        .into_iter()
        .flat_map(File::open);
    tables
        .flat_map(|table| {
            let lines = BufReader::new(table).lines().map_while(Result::ok).skip(1);
            lines.take_while(|line| line.split_whitespace().nth(3) == Some(TCP_LISTEN_STATE))
        })
        .any(is_wildcard)
}
