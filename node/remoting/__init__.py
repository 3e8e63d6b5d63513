"""The adapter for RocketMQ's Remoting protocol: frames to the broker's requests, and back."""
