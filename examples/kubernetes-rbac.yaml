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
  # These find each Pod's job. A rule for a kind that you have not installed does nothing.
  - {apiGroups: [batch], resources: [cronjobs], verbs: [list]}
  - {apiGroups: [apps], resources: [statefulsets, replicasets, deployments], verbs: [list]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [list]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [list]}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [list]}
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs, tfjobs, xgboostjobs, paddlejobs, jaxjobs, mpijobs, notebooks]
    verbs: [list]
  # This shows the nodes that NVIDIA's maintenance operator holds.
  - {apiGroups: [maintenance.nvidia.com], resources: [nodemaintenances], verbs: [list]}
  # The rest are needed only to move jobs, tell their owners and end them. You can grant them with
  # a Role instead, in only the namespaces that run on the fleet.
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  - {apiGroups: [batch], resources: [jobs, jobs/status], verbs: [patch]}
  - {apiGroups: [apps], resources: [statefulsets], verbs: [patch]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [patch]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [patch]}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [patch]}
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs, tfjobs, xgboostjobs, paddlejobs, jaxjobs, mpijobs, notebooks]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: rollout}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: rollout}
subjects: [{kind: ServiceAccount, name: rollout, namespace: rollout}]
