# The batch pool: full passes, a long queue, and no drafter.
apiVersion: v1
kind: ConfigMap
metadata:
  name: specserve-batch
data:
  # An edit to the gate's keys reaches running pods without a restart.
  config.yaml: |
    version: 1
    model: HuggingFaceTB/SmolLM2-1.7B-Instruct
    speculative_config: {method: "off"}
    max_num_seqs: 32
    max_queue: 1024
    timeout_seconds: 7200
    openai_port: 9000
    shutdown_grace_seconds: 600
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: specserve-batch
spec:
  selector:
    matchLabels: {app: specserve, pool: batch}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: specserve, pool: batch}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8002"}
    spec:
      terminationGracePeriodSeconds: 620  # preStop, shutdown_grace_seconds, and Triton's own exit
      automountServiceAccountToken: false
      containers:
        - name: specserve
          image: specserve
          command: [specserve, serve, --config, /etc/specserve/config.yaml, --host, 0.0.0.0]
          envFrom:
            - secretRef: {name: specserve, optional: true}  # HF_TOKEN and SPECSERVE_API_KEY
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
            - {name: openai, containerPort: 9000}
          resources:
            requests: {cpu: "4", memory: 10Gi}
            limits: {cpu: "4", memory: 10Gi}
          # The gateway's /health asks the BLS, so unlike Triton's own route it fails during a drain.
          startupProbe:
            httpGet: {path: /health, port: openai}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360  # a first start downloads the models
          readinessProbe:
            httpGet: {path: /health, port: openai}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 12  # long enough for `serve` to start Triton again by itself
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}  # until the Service has stopped sending requests here
          volumeMounts:
            - {name: config, mountPath: /etc/specserve, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: config, configMap: {name: specserve-batch}}
        - {name: cache, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: specserve-batch
spec:
  selector: {app: specserve, pool: batch}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    - {name: openai, port: 9000, targetPort: openai}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: specserve-batch
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: specserve-batch}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: specserve_requests_waiting}
        target: {type: AverageValue, averageValue: "32"}
    # A pool that is just large enough has no queue, and that alone would shrink it.
    - type: Pods
      pods:
        metric: {name: specserve_requests_running}
        target: {type: AverageValue, averageValue: "32"}
  behavior:
    scaleDown: {stabilizationWindowSeconds: 600}
