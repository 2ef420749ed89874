//! Finds the cycles that routes and servers form, and finds them again when a connection shows
//! that two endpoints are one server.

use std::collections::HashSet;

use parking_lot::RwLock;

use crate::net::server_registry;

/// Each pair is an input's index and an output's index.
#[derive(Default)]
pub(super) struct Cycles {
    /// The routes that lead back to their own input.
    pub routes: HashSet<(usize, usize)>,
    /// Each input on a cycle, with the outputs whose messages come back to it.
    pub returns: HashSet<(usize, usize)>,
    pub inputs: HashSet<usize>,
}

#[derive(Default)]
pub(super) struct CycleDetector {
    pub input_endpoints: Vec<Vec<String>>,
    pub output_endpoints: Vec<Vec<String>>,
    /// Each pair of an input and an output that a chain of routes joins.
    pub edges: Vec<(usize, usize)>,
    /// With the registry version for which they were found.
    pub known_cycles: RwLock<(Option<u64>, Cycles)>,
}

impl CycleDetector {
    /// Every cycle that can turn out to exist.
    pub(crate) fn find_possible_cycles(&self) -> Cycles {
        self.find_cycles(may_be_same_server)
    }

    /// Inspects the cycles that are known to exist.
    pub(crate) fn inspect_cycles(&self, inspect: impl FnOnce(&Cycles) -> bool) -> bool {
        let version = Some(server_registry::get_version());
        let known = self.known_cycles.read();
        if known.0 >= version {
            return inspect(&known.1);
        }
        drop(known);
        let mut known = self.known_cycles.write();
        if known.0 < version {
            *known = (version, self.find_cycles(is_same_server));
        }
        inspect(&known.1)
    }

    fn find_cycles(&self, is_same: fn(&str, &str) -> bool) -> Cycles {
        let mut shared_servers = HashSet::new();
        for (input, sources) in self.input_endpoints.iter().enumerate() {
            for (output, destinations) in self.output_endpoints.iter().enumerate() {
                if have_common_server(destinations, sources, is_same) {
                    shared_servers.insert((input, output));
                }
            }
        }
        let mut cycles = Cycles::default();
        for &(input, first) in &self.edges {
            for last in self.find_reachable_outputs(first, &shared_servers) {
                if shared_servers.contains(&(input, last)) {
                    cycles.routes.insert((input, first));
                    cycles.returns.insert((input, last));
                    cycles.inputs.insert(input);
                }
            }
        }
        cycles
    }

    /// Where a message sent to `first` can end up, by way of servers, inputs and routes.
    fn find_reachable_outputs(
        &self,
        first: usize,
        shared_servers: &HashSet<(usize, usize)>,
    ) -> Vec<usize> {
        let mut reached = vec![first];
        let mut visited_count = 0;
        while let Some(&output) = reached.get(visited_count) {
            visited_count += 1;
            for &(input, next) in &self.edges {
                if !reached.contains(&next) && shared_servers.contains(&(input, output)) {
                    reached.push(next);
                }
            }
        }
        reached
    }
}

pub(crate) fn have_common_server(
    destinations: &[String],
    sources: &[String],
    is_same: fn(&str, &str) -> bool,
) -> bool {
    destinations
        .iter()
        .any(|destination| sources.iter().any(|source| is_same(destination, source)))
}

/// Any two host names can lead to one server, but a different port counts as a different server.
pub(crate) fn may_be_same_server(destination: &str, source: &str) -> bool {
    destination.rsplit(':').next() == source.rsplit(':').next()
}

fn is_same_server(destination: &str, source: &str) -> bool {
    destination == source
        || (may_be_same_server(destination, source)
            && server_registry::is_same_server(destination, source))
}
