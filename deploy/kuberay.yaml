# Baton on KubeRay 1.6 or later, from the image that deploy/Dockerfile builds. First make the secret that holds
# BATON_API_KEY, BATON_METRICS_KEY, BATON_ADMIN_KEY and, for a gated model, HF_TOKEN:
#   kubectl create secret generic baton --from-env-file deploy/secrets.env
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: baton
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}
  headGroupSpec:
    rayStartParams: {object-store-memory: "104857600"}
    template:
      metadata:
        labels: {app: baton-head}
      spec:
        terminationGracePeriodSeconds: 60
        containers:
          - name: ray
            image: &image registry.example.com/baton:0.1.0
            env: &env
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: RAY_worker_niceness, value: "0"}
            envFrom:
              - secretRef: {name: baton}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
              - {name: http, containerPort: 8000}
            resources:
              limits: {cpu: "4", memory: 16Gi}
            lifecycle:
              # In the background, since workers join only once the head's container has started.
              postStart:
                exec:
                  command:
                    - bash
                    - -c
                    - >-
                      (until baton serve -c /opt/baton/deploy/configs/gpu-cluster.yaml --address auto --detach;
                      do sleep 10; done) </dev/null &>/proc/1/fd/1 &
              preStop:
                exec: {command: [baton, stop]}
  workerGroupSpecs:
    - groupName: context
      replicas: 1
      minReplicas: 1
      maxReplicas: 8
      rayStartParams: {object-store-memory: "104857600", resources: '"{\"context\": 1}"'}
      template:
        spec:
          nodeSelector: {nvidia.com/gpu.product: NVIDIA-L40S}
          containers:
            - &worker
              name: ray
              image: *image
              env: *env
              resources:
                limits: {cpu: "6", memory: 48Gi, nvidia.com/gpu: 1}
    - groupName: generation
      replicas: 1
      minReplicas: 1
      maxReplicas: 8
      rayStartParams: {object-store-memory: "104857600", resources: '"{\"generation\": 1}"'}
      template:
        spec:
          nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
          containers: [*worker]
---
apiVersion: v1
kind: Service
metadata:
  name: baton
spec:
  selector: {app: baton-head}
  ports:
    - {name: http, port: 8000}
