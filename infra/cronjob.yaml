# Starts rayjob.yaml every night, unless the last night's is still going. See docs/deploying.md.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ray-eval-nightly
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: ray-eval-nightly
rules:
  - {apiGroups: [ray.io], resources: [rayjobs], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [configmaps], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [ray-eval-job], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: ray-eval-nightly
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ray-eval-nightly}
subjects:
  - {kind: ServiceAccount, name: ray-eval-nightly}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: ray-eval-nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 14400
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        spec:
          serviceAccountName: ray-eval-nightly
          restartPolicy: Never
          containers:
            - name: start
              image: alpine/kubectl:1.34.1
              command: [sh, -euc]
              # The RayJob outlives this pod, so the policy above cannot keep two of them apart.
              args:
                - |
                  last=$(kubectl get rayjob ray-eval --ignore-not-found \
                    -o 'jsonpath={.metadata.name}:{.status.jobDeploymentStatus}')
                  case "$last" in
                    "" | : | *:Complete | *:Failed | *:ValidationFailed) ;;
                    *) echo "The last night's job has not ended ($last)."; exit 0 ;;
                  esac
                  kubectl delete rayjob ray-eval --ignore-not-found --wait
                  kubectl apply -f /manifests/rayjob.yaml
              volumeMounts:
                - {name: manifests, mountPath: /manifests, readOnly: true}
          volumes:
            - name: manifests
              configMap:
                name: ray-eval-manifests
