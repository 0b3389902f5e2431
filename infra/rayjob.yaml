# One job on a cluster of its own: a head that stays, and spot GPUs that come and go.
# docs/deploying.md lists what to replace.
apiVersion: v1
kind: ConfigMap
metadata:
  name: ray-eval-job
data:
  job.yaml: |
    models:
      - HuggingFaceTB/SmolLM2-135M
    corpora:
      - s3://BUCKET/corpora/held-out/*.jsonl
    out: s3://BUCKET/ray-eval
    watch: {fail_on_regression: true}
    engine: vllm
    device: gpu  # the cluster has none until the autoscaler adds them
    checkpoint_cache_gb: 100
    workers: 8  # what the autoscaler is asked for
    patience: 1800  # a spot node can take a while to come, and to pull the image
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: ray-eval
spec:
  # KubeRay retries any failure, whatever its exit status. By LAUNCH, which is replaced each time
  # this is applied, a retry knows the attempts before it, and fails on their regressions too.
  entrypoint: ray-eval run /etc/ray-eval/job.yaml --address auto --launch-id LAUNCH
  backoffLimit: 2  # a new cluster resumes from the store
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    autoscalerOptions:
      idleTimeoutSeconds: 180
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-gpus: "0"
      template:
        spec:
          # Losing the head loses the cluster. On GKE the label is cloud.google.com/gke-spot.
          affinity:
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                  - matchExpressions:
                      - {key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}
          containers:
            - name: ray
              image: REGISTRY/ray-eval:0.1.0
              # Never in runtimeEnvYAML, which the dashboard shows.
              envFrom:
                - secretRef:
                    name: ray-eval-credentials
              resources:
                requests: {cpu: "8", memory: 32Gi}
                limits: {cpu: "8", memory: 32Gi}
              volumeMounts:
                - {name: job, mountPath: /etc/ray-eval, readOnly: true}
          volumes:
            - name: job
              configMap:
                name: ray-eval-job
    workerGroupSpecs:
      - groupName: spot-gpus
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            # Karpenter's label. On GKE it is cloud.google.com/gke-spot: "true".
            nodeSelector:
              karpenter.sh/capacity-type: spot
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray
                image: REGISTRY/ray-eval:0.1.0
                envFrom:
                  - secretRef:
                      name: ray-eval-credentials
                resources:
                  # The disk holds checkpoint_cache_gb, and the hub's downloads beside it.
                  requests: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1", ephemeral-storage: 150G}
                  limits: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}
                volumeMounts:
                  - {name: cache, mountPath: /root/.cache}
            volumes:
              - name: cache
                emptyDir: {}
