"""A paho client that hears its own messages at each QoS, then dies and leaves its will."""

import os
import queue
import sys

import paho.mqtt.client as mqtt

port, version = int(sys.argv[1]), sys.argv[2]
heard = queue.Queue()
client = mqtt.Client("paho", protocol=mqtt.MQTTv5 if version == "5" else mqtt.MQTTv311)
client.on_subscribe = lambda *_: heard.put("subscribed")
client.on_message = lambda _client, _data, message: heard.put(message.payload.decode())
client.will_set("paho/will", "died", qos=1)
client.connect("127.0.0.1", port)
client.loop_start()
client.subscribe([("paho/+", 2), ("paho/#", 0)])
assert heard.get(timeout=60) == "subscribed"
for qos in range(3):
    client.publish("paho/data", f"qos {qos}", qos).wait_for_publish(60)
    assert heard.get(timeout=60) == f"qos {qos}"
os._exit(0)
