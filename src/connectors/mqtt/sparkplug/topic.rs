//! Sparkplug topics and ids.

use std::borrow::Cow;

use bytestring::ByteString;

use crate::model::topic::TopicSyntax;

const NAMESPACE: &str = "spBv1.0";

/// The group id and the edge node id.
pub(super) struct NodeId {
    pub group_id: String,
    pub edge_node_id: String,
}

impl NodeId {
    pub(super) fn format_topic(&self, message_type: &str) -> ByteString {
        let (group_id, edge_node_id) = (&self.group_id, &self.edge_node_id);
        format!("{NAMESPACE}/{group_id}/{message_type}/{edge_node_id}").into()
    }

    pub(super) fn format_device_topic(&self, message_type: &str, device_id: &str) -> ByteString {
        let (group_id, edge_node_id) = (&self.group_id, &self.edge_node_id);
        format!("{NAMESPACE}/{group_id}/{message_type}/{edge_node_id}/{device_id}").into()
    }
}

pub(super) fn format_state_topic(host_id: &str) -> ByteString {
    format!("{NAMESPACE}/STATE/{host_id}").into()
}

/// Replaces what one topic level cannot contain.
pub(super) fn sanitize_id(name: &str) -> Cow<'_, str> {
    let sanitized = TopicSyntax::Mqtt.sanitize_topic(name);
    match sanitized.contains('/') {
        true => sanitized.replace('/', ":").into(),
        false => sanitized,
    }
}
