"""Refuses what Kubernetes or KubeRay would refuse, with no cluster at hand.

The API server accepts a RayJob whose pods it will refuse later, and such a job waits for ever with the cause only in
the operator's log. So each part of a manifest is checked against a table of fields as it is rendered.
"""
