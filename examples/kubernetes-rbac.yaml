# Every permission that rollout needs. The tests run under this role.
apiVersion: v1
kind: Namespace
metadata: {name: rollout}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: rollout, namespace: rollout}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: rollout}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [list]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [batch], resources: [jobs], verbs: [list]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  # These two are needed only to move jobs. You can grant them with a Role instead, in only the
  # namespaces that opt in.
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  - {apiGroups: [batch], resources: [jobs, jobs/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: rollout}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: rollout}
subjects: [{kind: ServiceAccount, name: rollout, namespace: rollout}]
