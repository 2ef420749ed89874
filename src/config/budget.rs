//! Divides `gateway.memory` among the buffers.

use super::load_cost::LoadCost;
use super::local::GatewaySettings;
use super::validated_connector::{ValidatedInput, ValidatedOutput, ValidatedServer};
use crate::connector::{AcceptedMessages, SessionClaim};
use crate::delivery::LoopDetector;
use crate::model::Size;
use crate::route::Router;
use crate::route::aggregate::BYTES_PER_SERIES;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// The program's resident pages, above which they are released. Forwarding uses up to this much.
pub(crate) const PROGRAM_BYTES: usize = 11 * MIB;
/// The program, the store, the web server and the allocator's overhead.
const BASE_BYTES: usize = PROGRAM_BYTES + 2 * MIB;
/// `BASE_BYTES` during startup, which runs more of the program, while the store is still empty.
const START_BASE_BYTES: usize = 15 * MIB;
/// The same during a config change. Program pages take up to 15 MiB then.
const CHANGE_BASE_BYTES: usize = 18 * MIB;
/// The bodies of all HTTP requests together. The largest one takes 2.25 MiB with its read buffer.
pub(crate) const REQUEST_BODY_BYTES: usize = 2560 * KIB;
/// The events that wait for live tails, and the payloads and subjects that are kept for previews.
const TAP_BYTES: usize = 3 * MIB;
/// An input's recent events.
const TAP_BYTES_PER_INPUT: usize = 64 * KIB;
/// A connector's thread and runtime.
const BYTES_PER_CONNECTOR: usize = 96 * KIB;
/// The block that an output is reading, and its decompressor.
const BYTES_PER_READER: usize = 224 * KIB;
/// Limits a buffer's extra size to `gateway.memory` divided by this. A buffer keeps its size until
/// its connector restarts, so it must leave memory for connectors that are added later.
const MAX_EXTRA_BUFFER_DIVISOR: usize = 24;
const MIN_BUFFER_BYTES: usize = 256 * KIB;
/// Large messages fill two WAL segments at a time.
const UNSEALED_WAL_BYTES: usize = 2 * MIB;
/// With large messages, `BASE_BYTES` covers this much of the routes and points.
const SMALL_CONFIG_BYTES: usize = 256 * KIB;
/// With large messages, `BASE_BYTES` covers this much of the outputs' memory for small ones.
const SMALL_OUTPUTS_BYTES: usize = 2560 * KIB;
/// During a commit a message exists as a row, a block and sled's values, in addition to the
/// previous block.
const STORE_MESSAGE_COPIES: usize = 4;
/// A batch holds two more copies of a message: as a line, and compressed.
const BATCH_MESSAGE_COPIES: usize = 2;
const DEFAULT_MAX_SERIES: usize = 20_000;
/// What the default limit allows beside the polled points.
const MIN_UNPOLLED_SERIES: usize = 10_000;
/// The aggregation thread's reader, and the commit that it builds.
const AGGREGATION_BYTES: usize = MIB;
/// The decompression of a binary update, or the process that supervises its trial.
const UPDATE_BYTES: usize = 2 * MIB;
const DEFAULT_MEMORY: Size = Size::from_mib(32);

#[derive(Debug, Clone, Copy, Default)]
pub struct MemoryBudget {
    /// For the whole process.
    pub total_bytes: usize,
    /// What the config needs to start and to forward events.
    pub min_bytes: usize,
    /// What it needs if the API is used and the config is changed as well.
    pub required_bytes: usize,
    /// For events between the inputs and the disk.
    pub ingest_bytes: usize,
    /// For each input's own buffers, which must hold a whole message.
    pub bytes_per_input: usize,
    /// Each output's window of unacknowledged records. A larger record is sent alone.
    pub bytes_per_output: usize,
    /// For all routes with `aggregate`.
    pub max_series: usize,
}

/// The memory of the parts of a config that are not connectors or routes.
pub(super) struct OtherCosts {
    pub alarm_bytes: usize,
    pub allows_updates: bool,
    pub load: LoadCost,
}

/// What the enabled inputs and outputs need, in total.
#[derive(Default)]
struct ConnectorCosts {
    thread_bytes: usize,
    connection_bytes: usize,
    /// The buffers of point inputs, which are in use whatever the size of the messages.
    poll_buffer_bytes: usize,
    compiled_point_bytes: usize,
    recent_event_bytes: usize,
    /// One for the event sink, and one for each connector that may receive a maximum-size message.
    buffer_count: usize,
    /// Simultaneous copies of a maximum-size message.
    copy_count: usize,
    output_count: usize,
    /// The outputs' threads, connections and smallest buffers.
    output_bytes: usize,
}

impl ConnectorCosts {
    fn sum_enabled(inputs: &[ValidatedInput], outputs: &[ValidatedOutput]) -> Self {
        let mut costs = Self {
            buffer_count: 1,
            copy_count: STORE_MESSAGE_COPIES,
            ..Self::default()
        };
        for input in inputs.iter().filter(|input| input.enabled) {
            costs.add_input(input, outputs);
        }
        for output in outputs.iter().filter(|output| output.enabled) {
            costs.add_output(output);
        }
        costs
    }

    fn add_input(&mut self, input: &ValidatedInput, outputs: &[ValidatedOutput]) {
        let capabilities = input.connector.capabilities();
        let output_capabilities = outputs.iter().map(|output| output.connector.capabilities());
        self.thread_bytes += BYTES_PER_CONNECTOR;
        self.recent_event_bytes += TAP_BYTES_PER_INPUT;
        self.compiled_point_bytes += input.connector.estimate_point_bytes();
        match input.connector.points() {
            Some(_) => self.poll_buffer_bytes += capabilities.base_memory_bytes,
            None => self.connection_bytes += capabilities.base_memory_bytes,
        }
        self.connection_bytes += LoopDetector::get_memory_bytes(&capabilities, output_capabilities);
        self.buffer_count += usize::from(capabilities.accepts != AcceptedMessages::Commands);
        self.copy_count +=
            capabilities.message_copies + count_shared_copies(input.connector.get_session_claim());
    }

    fn add_output(&mut self, output: &ValidatedOutput) {
        let uplink = &output.settings.1;
        let thread_bytes = BYTES_PER_CONNECTOR + BYTES_PER_READER;
        let connection_bytes =
            output.connector.capabilities().base_memory_bytes + uplink.get_memory_bytes();
        self.thread_bytes += thread_bytes;
        self.connection_bytes += connection_bytes;
        self.output_count += 1;
        self.output_bytes += thread_bytes + connection_bytes + MIN_BUFFER_BYTES;
        self.buffer_count += 1;
        self.copy_count += count_shared_copies(output.connector.get_session_claim());
        self.copy_count += 1 + uplink.batch.as_ref().map_or(0, |_| BATCH_MESSAGE_COPIES);
    }
}

impl MemoryBudget {
    pub(super) fn allocate(
        gateway: &GatewaySettings,
        inputs: &[ValidatedInput],
        outputs: &[ValidatedOutput],
        servers: &[ValidatedServer],
        router: Option<&Router>,
        costs: OtherCosts,
    ) -> Self {
        let max_series = compute_max_series(gateway, inputs, router);
        let aggregation_bytes = match router.is_some_and(Router::has_aggregates) {
            true => {
                max_series
                    .saturating_mul(BYTES_PER_SERIES)
                    .min(usize::MAX / 2)
                    + AGGREGATION_BYTES
            }
            false => 0,
        };
        let server_bytes: usize = servers
            .iter()
            .filter(|server| server.enabled)
            .map(|server| BYTES_PER_CONNECTOR + server.connector.estimate_memory_bytes())
            .sum();
        let point_bytes = router.map_or(0, |it| compute_output_point_bytes(inputs, outputs, it));
        let update_bytes = usize::from(costs.allows_updates) * UPDATE_BYTES;
        let connector_costs = ConnectorCosts::sum_enabled(inputs, outputs);
        let ConnectorCosts {
            thread_bytes,
            connection_bytes,
            buffer_count,
            copy_count,
            ..
        } = connector_costs;
        let state_bytes = aggregation_bytes
            + costs.alarm_bytes
            + server_bytes
            + point_bytes
            + update_bytes
            + connector_costs.poll_buffer_bytes;
        // The compiled routes and points, which exist twice during a change.
        let compiled_bytes =
            router.map_or(0, Router::estimate_memory_bytes) + connector_costs.compiled_point_bytes;

        let max_message_bytes = gateway.max_message.as_usize().max(MIN_BUFFER_BYTES);
        // A buffer mostly holds either many small messages or one large one.
        let small_message_bytes = connection_bytes + buffer_count * MIN_BUFFER_BYTES;
        let large_message_bytes = copy_count
            .saturating_mul(max_message_bytes)
            .saturating_add(UNSEALED_WAL_BYTES);
        let small_message_total =
            BASE_BYTES + state_bytes + compiled_bytes + thread_bytes + small_message_bytes;
        let resident_bytes = (BASE_BYTES + state_bytes)
            .saturating_add(compiled_bytes.saturating_sub(SMALL_CONFIG_BYTES));
        let large_message_total = large_message_bytes.saturating_add(resident_bytes);
        let traffic_total = small_message_total.max(large_message_total);
        let start_total = START_BASE_BYTES + compiled_bytes + costs.load.start_bytes;
        // An output can hold a large message while the small ones before it are unacknowledged.
        let mixed_message_bytes = large_message_bytes.saturating_add(
            connector_costs
                .output_bytes
                .saturating_sub(SMALL_OUTPUTS_BYTES),
        );
        let mixed_message_total = mixed_message_bytes.saturating_add(resident_bytes);
        let api_total = small_message_total
            .max(mixed_message_total)
            .saturating_add(REQUEST_BODY_BYTES + TAP_BYTES + connector_costs.recent_event_bytes);
        // Events keep flowing during a change, and a stalled output keeps its buffer full.
        let idle_change_total =
            compute_change_bytes(costs.load) + state_bytes + 2 * compiled_bytes + thread_bytes;
        let change_total =
            idle_change_total.saturating_add(small_message_bytes.max(mixed_message_bytes));
        let min_bytes = round_up_to_mib(traffic_total.max(start_total));
        let required_bytes = round_up_to_mib(api_total.max(change_total));
        let configured = gateway.memory.unwrap_or(DEFAULT_MEMORY);
        // Two thirds of the surplus stay unallocated, because buffered data is copied when it is
        // sent.
        let surplus =
            (configured.as_usize()).saturating_sub(idle_change_total + small_message_bytes);
        let max_extra_bytes = configured.as_usize() / MAX_EXTRA_BUFFER_DIVISOR;
        let buffer_bytes = (MIN_BUFFER_BYTES + surplus / 3 / buffer_count)
            .min(max_message_bytes + max_extra_bytes);
        let spare_bytes = configured.as_usize().saturating_sub(required_bytes);
        let max_output_bytes = MIN_BUFFER_BYTES + spare_bytes / connector_costs.output_count.max(1);
        let needed_bytes = gateway.memory.map_or(required_bytes, |_| min_bytes);
        Self {
            total_bytes: configured.as_usize().max(needed_bytes),
            min_bytes,
            required_bytes,
            // Independent of the number of connectors, because it is set once at startup.
            ingest_bytes: max_message_bytes + max_extra_bytes / 2,
            bytes_per_input: buffer_bytes.max(max_message_bytes),
            bytes_per_output: buffer_bytes.min(max_output_bytes),
            max_series,
        }
    }
}

/// A lower bound for the memory of a gateway that starts with a config of this cost.
pub(super) fn compute_min_start_bytes(load: LoadCost) -> usize {
    START_BASE_BYTES + load.start_bytes
}

/// A lower bound for the memory of a gateway that changes to a config of this cost.
pub(super) fn compute_change_bytes(load: LoadCost) -> usize {
    CHANGE_BASE_BYTES + load.change_bytes
}

pub(super) fn round_up_to_mib(bytes: usize) -> usize {
    bytes.div_ceil(MIB).saturating_mul(MIB)
}

fn count_shared_copies(claim: Option<&dyn SessionClaim>) -> usize {
    usize::from(claim.is_some_and(SessionClaim::is_shared))
}

fn compute_max_series(
    gateway: &GatewaySettings,
    inputs: &[ValidatedInput],
    router: Option<&Router>,
) -> usize {
    if let Some(max_series) = gateway.max_series {
        return max_series.get() as usize;
    }
    let indexes = router.map_or_default(Router::list_aggregated_inputs);
    let point_counts = indexes
        .into_iter()
        .filter_map(|index| inputs.get(index).map(count_points));
    DEFAULT_MAX_SERIES.max(point_counts.sum::<usize>() + MIN_UNPOLLED_SERIES)
}

fn count_points(input: &ValidatedInput) -> usize {
    input.connector.points().map_or(0, |table| {
        let catalog = table.watch_catalog();
        let devices = &catalog.borrow().devices;
        devices.iter().map(|it| it.point_set.points.len()).sum()
    })
}

/// What outputs keep for the points of the inputs that are routed to them.
fn compute_output_point_bytes(
    inputs: &[ValidatedInput],
    outputs: &[ValidatedOutput],
    router: &Router,
) -> usize {
    let inputs = inputs.iter().enumerate().filter(|(_, input)| input.enabled);
    let input_bytes = inputs.map(|(index, input)| {
        let reached = router.list_reachable_outputs(index).into_iter();
        let enabled = reached.map(|it| &outputs[it]).filter(|it| it.enabled);
        let sizes = enabled.map(|output| output.connector.capabilities().bytes_per_point);
        count_points(input) * sizes.sum::<usize>()
    });
    input_bytes.sum()
}
