"""The pods of one StatefulSet, acting as one service.

Kubernetes keeps the books. Its Pods say who the replicas are, and a Lease says which of them answers for a
name. It never runs two pods of one name, so nothing here expires, and a replica need not prove that it lives.
"""
