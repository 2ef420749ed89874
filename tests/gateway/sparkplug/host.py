"""A Sparkplug host application that decodes with pysparkplug's schema.

    host.py run PORT [HOST_ID]             prints each message of an edge node as a line of JSON
    host.py send PORT TOPIC JSON [retain]  publishes a payload, given in its JSON form

Each line lists the specification's assertions that the message violates, by their `tck-id`. The
host requests a rebirth when it gets a message that does not continue a session that it knows.
"""

import json
import sys
import time
import zlib

from google.protobuf import json_format
from paho.mqtt import client as mqtt
from paho.mqtt import publish
from paho.mqtt.subscribeoptions import SubscribeOptions
from pysparkplug import DataType
from pysparkplug._protobuf import Payload

REBIRTH_METRIC = "Node Control/Rebirth"


def get_time_ms():
    return int(time.time() * 1000)


def get_oneof(message):
    field = message.WhichOneof("value")
    return getattr(message, field) if field else None


class Host:
    def __init__(self, port, host_id):
        self.next_seq = None
        self.births = {}
        self.requested_at = 0
        self.violations = []
        self.state_topic = host_id and f"spBv1.0/STATE/{host_id}"
        self.started_at = get_time_ms()
        self.client = mqtt.Client(protocol=mqtt.MQTTv5)
        if self.state_topic:
            self.client.will_set(self.state_topic, self.format_state(False), 1, True)
        # These options show the QoS and the retain flag of the publisher.
        options = SubscribeOptions(qos=1, retainAsPublished=True)
        self.client.on_connect = lambda *_: self.client.subscribe("spBv1.0/#", options=options)
        self.client.on_subscribe = self.announce_state
        self.client.on_message = self.handle_message
        self.client.connect("127.0.0.1", port)

    def format_state(self, is_online):
        return json.dumps({"online": is_online, "timestamp": self.started_at})

    def announce_state(self, *_):
        if self.state_topic:
            self.client.publish(self.state_topic, self.format_state(True), 1, True)
        print(json.dumps({"type": "READY", "violations": []}), flush=True)

    def check(self, condition, assertion_id):
        if not condition:
            self.violations.append(assertion_id)

    def request_rebirth(self, group, node):
        if get_time_ms() - self.requested_at > 1000:
            self.requested_at = get_time_ms()
            payload = Payload(timestamp=get_time_ms())
            payload.metrics.add(name=REBIRTH_METRIC, datatype=DataType.BOOLEAN, boolean_value=True)
            self.client.publish(f"spBv1.0/{group}/NCMD/{node}", payload.SerializeToString())

    def handle_message(self, _client, _data, message):
        _, group, kind, *ids = message.topic.split("/")
        if group == "STATE" or kind.endswith("CMD"):
            return
        payload = Payload.FromString(message.payload)
        is_compressed = payload.uuid == "SPBV1.0_COMPRESSED"
        if is_compressed:
            envelope, inflated = payload, zlib.decompress(payload.body)
            payload = Payload.FromString(inflated)
            assert envelope.seq == payload.seq and len(message.payload) < len(inflated)
        device = ids[1] if len(ids) > 1 else None
        self.violations = []
        self.check(len(ids) == (2 if kind[0] == "D" else 1), "topic-structure")
        self.check_envelope(kind, message, payload)
        if kind == "NBIRTH":
            self.next_seq, self.births, self.requested_at = 0, {}, 0
        if kind == "NDEATH":
            birth = self.births.get(None, {}).get("bdSeq")
            if birth and birth.long_value == payload.metrics[0].long_value:
                self.next_seq, self.births = None, {}
        elif payload.seq == self.next_seq:
            self.next_seq = (payload.seq + 1) % 256
        else:
            self.check(self.next_seq is None, "payloads-sequence-num-incrementing")
            self.next_seq, self.births = None, {}
            self.request_rebirth(group, ids[0])
            print(json.dumps({"type": "IGNORED", "violations": self.violations}), flush=True)
            return
        if kind.endswith("BIRTH"):
            self.record_birth(device, payload)
        elif kind != "NDEATH":
            self.check(device in self.births, "payloads-ddata-order")
        metrics = [self.decode_metric(kind, device, metric) for metric in payload.metrics]
        if kind == "DDEATH":
            self.births.pop(device, None)
        line = {"type": kind, "topic": message.topic, "device": device, "metrics": metrics}
        line |= {"is_compressed": is_compressed, "bytes": len(message.payload)}
        print(json.dumps(line | {"violations": self.violations}), flush=True)

    def check_envelope(self, kind, message, payload):
        names = [metric.name for metric in payload.metrics]
        if kind == "NDEATH":
            self.check(message.qos == 1, "payloads-ndeath-will-message-qos")
            self.check(not message.retain, "payloads-ndeath-will-message-retain")
            self.check(not payload.HasField("seq"), "payloads-ndeath-seq")
            self.check(names == ["bdSeq"], "topics-ndeath-payload")
        else:
            self.check(message.qos == 0 and not message.retain, f"topics-{kind.lower()}-mqtt")
            self.check(payload.HasField("seq"), "payloads-sequence-num-always-included")
            self.check(payload.timestamp > 0, f"payloads-{kind.lower()}-timestamp")
        if kind == "NBIRTH":
            self.check(payload.seq == 0, "topics-nbirth-seq-num")
            self.check("bdSeq" in names, "payloads-nbirth-bdseq")
            self.check(REBIRTH_METRIC in names, "payloads-nbirth-rebirth-req")

    def record_birth(self, device, payload):
        self.check(device not in self.births, "operational-behavior-data-publish-dbirth")
        self.births[device] = {
            metric.alias if metric.HasField("alias") else metric.name: metric
            for metric in payload.metrics
        }
        keys = [key for birth in self.births.values() for key in birth]
        is_unique = len(self.births[device]) == len(payload.metrics) and len(set(keys)) == len(keys)
        self.check(is_unique, "payloads-alias-uniqueness")

    def decode_metric(self, kind, device, metric):
        definition = metric
        if kind == "DDATA":
            definition = self.births.get(device, {}).get(metric.alias)
            self.check(definition, "operational-behavior-data-publish-dbirth")
            self.check(not metric.HasField("name"), "payloads-alias-data-cmd-requirement")
            self.check(not metric.HasField("datatype"), "payloads-metric-datatype-not-req")
            if not definition:
                return {}
        self.check(definition.datatype, "payloads-metric-datatype-req")
        self.check(metric.timestamp > 0, "payloads-name-birth-data-requirement")
        datatype, value = DataType(definition.datatype), get_oneof(metric)
        if kind == "DBIRTH":
            self.check(metric.name and metric.alias, "payloads-alias-birth-requirement")
        self.check(metric.is_null == (value is None), "operational-behavior-data-publish-dbirth-values")
        if value is not None:
            self.check(metric.HasField(datatype.field), "payloads-metric-datatype-value")
            value = datatype.decode(value)
        if metric.name == REBIRTH_METRIC:
            self.check(value is False, "operational-behavior-data-commands-rebirth-value")
            self.check(not metric.HasField("alias"), "operational-behavior-data-commands-rebirth-name-aliases")
        if metric.name == "bdSeq":
            self.check(datatype == DataType.INT64, "message-flow-edge-node-birth-publish-nbirth-payload-bdSeq")
        return {
            "name": definition.name,
            "alias": metric.alias,
            "type": datatype.name,
            "value": value,
            "timestamp": metric.timestamp,
            "is_historical": metric.is_historical,
            "properties": self.decode_properties(metric.properties),
        }

    def decode_properties(self, properties):
        self.check(len(properties.keys) == len(properties.values), "payloads-propertyset-keys-array-size")
        by_key = dict(zip(properties.keys, properties.values, strict=False))
        for key, value in by_key.items():
            self.check(value.type, "payloads-metric-propertyvalue-type-req")
            if key == "Quality":
                self.check(value.type == DataType.INT32, "payloads-propertyset-quality-value-type")
                self.check(get_oneof(value) in (0, 192, 500), "payloads-propertyset-quality-value-value")
        return {key: get_oneof(value) for key, value in by_key.items()}


def send_payload(port, topic, text, retain=None):
    payload = json_format.Parse(text, Payload(timestamp=get_time_ms()))
    publish.single(topic, payload.SerializeToString(), 1, bool(retain), "127.0.0.1", int(port))


def run_host(port, host_id=None):
    Host(int(port), host_id).client.loop_forever()


if __name__ == "__main__":
    {"run": run_host, "send": send_payload}[sys.argv[1]](*sys.argv[2:])
