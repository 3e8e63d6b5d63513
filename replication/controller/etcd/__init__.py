"""The controller's value on etcd."""
