# Starts rayjob.yaml every night, and ends as that does. See docs/deploying.md.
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
      backoffLimit: 6  # for this pod. The RayJob has its own retries
      podFailurePolicy:
        rules:
          - {action: FailJob, onExitCodes: {operator: In, values: [3]}}
          - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
      template:
        spec:
          serviceAccountName: ray-eval-nightly
          restartPolicy: Never
          containers:
            - name: start
              image: alpine/kubectl:1.34.1
              env:
                - name: NIGHT  # the same in every pod of one night
                  valueFrom:
                    fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
              command: [sh, -euc]
              # The RayJob outlives this pod, so one may be there already: tonight's, or an older one.
              args:
                - |
                  wait_for_end() {
                    while :; do
                      state=$(kubectl get rayjob ray-eval --ignore-not-found \
                        -o 'jsonpath={.spec.entrypoint}:{.status.jobDeploymentStatus}')
                      case "$state" in
                        "" | : | *:Complete | *:Failed | *:ValidationFailed) return ;;
                      esac
                      sleep 30
                    done
                  }
                  wait_for_end
                  case "$state" in
                    *"$NIGHT"*) ;;
                    *)
                      kubectl delete rayjob ray-eval --ignore-not-found --wait
                      sed "s/LAUNCH/$NIGHT/" /manifests/rayjob.yaml | kubectl apply -f -
                      wait_for_end
                      ;;
                  esac
                  case "$state" in
                    *:Complete) ;;
                    *) echo "The RayJob failed ($state). See summary.md in the store."; exit 3 ;;
                  esac
              volumeMounts:
                - {name: manifests, mountPath: /manifests, readOnly: true}
          volumes:
            - name: manifests
              configMap:
                name: ray-eval-manifests
