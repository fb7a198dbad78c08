# Tenure on Ray. It needs KubeRay 1.4 and Kubernetes 1.29 or later, and the secrets
# tenure-tokens, tenure-store and ray-token. See docs/how-to/hosting/run-on-ray.md.
#
# Every container has one image: built FROM ops/Containerfile with EXTRAS=ray, the agent in /app.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: shop
spec:
  rayVersion: "2.61.0"
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # A node with no CPU gets no shard.
      include-dashboard: "false"
      node-manager-port: "6380"
    template:
      metadata:
        labels: {app: shop, part: head}
      spec:
        enableServiceLinks: false
        securityContext: &user
          runAsNonRoot: true
          runAsUser: 10001
          fsGroup: 10001
        containers:
          - name: ray
            image: &image shop-agent:1.0
            env: &ray
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: ray-token, key: token}
              - name: DATABASE_URL
                valueFrom:
                  secretKeyRef: {name: tenure-store, key: url}
            ports:
              - {name: gcs-server, containerPort: 6379}
            # KubeRay's own probes ask the dashboard's agent, which this image does not have.
            readinessProbe: &raylet
              tcpSocket: {port: 6380}
              initialDelaySeconds: 10
              failureThreshold: 12
            livenessProbe: *raylet
            resources:
              limits: {cpu: "1", memory: 2Gi}
  workerGroupSpecs:
    - groupName: shards
      replicas: 3
      minReplicas: 1
      maxReplicas: 50
      rayStartParams:
        node-manager-port: "6380"
      template:
        metadata:
          labels: {app: shop, part: shards}
        spec:
          enableServiceLinks: false
          securityContext: *user
          terminationGracePeriodSeconds: 630 # For the drain, and then Ray's own stop.
          containers:
            - name: ray
              image: *image
              env: *ray
              lifecycle:
                preStop:
                  exec:
                    command:
                      - sh
                      - -c
                      - tenure drain "$HOSTNAME" --ray-address shop-head-svc:6379 --timeout 600
              readinessProbe: *raylet
              livenessProbe: *raylet
              resources:
                limits: {cpu: "4", memory: 4Gi} # A shard for each CPU.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop-gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app: shop, part: gateway}
  template:
    metadata:
      labels: {app: shop, part: gateway}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      shareProcessNamespace: true # Ray finds its node among the processes that it can see.
      terminationGracePeriodSeconds: 70 # The gateway's stop, and then that of its shards.
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      initContainers:
        - name: ray # A gateway runs on a node. This one has no CPU, and rejoins a new head.
          restartPolicy: Always
          image: shop-agent:1.0
          command: [ray, start, --block, --num-cpus=0, "--address=shop-head-svc:6379"]
          env:
            - &mode {name: RAY_AUTH_MODE, value: token}
            - &token
              name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: ray-token, key: token}
          resources:
            limits: {memory: 1Gi}
          volumeMounts: &mounts
            - {name: ray, mountPath: /tmp/ray}
      containers:
        - name: tenure
          image: shop-agent:1.0
          args: [serve, "app:agent"]
          env:
            - *mode
            - *token
            - {name: TENURE_BACKEND, value: ray}
            - {name: TENURE_RAY_ADDRESS, value: "shop-head-svc:6379"}
            - {name: TENURE_STORE, value: "env:DATABASE_URL"} # Each node looks it up for itself.
            - {name: TENURE_TLS_PROXY, value: "true"} # Your ingress serves TLS.
            - {name: TENURE_ALLOWED_HOSTS, value: shop-gateway}
            - name: DATABASE_URL
              valueFrom:
                secretKeyRef: {name: tenure-store, key: url}
            - name: TENURE_TOKENS
              valueFrom:
                secretKeyRef: {name: tenure-tokens, key: tokens}
          ports:
            - {name: tenure, containerPort: 8700}
          startupProbe:
            httpGet: {path: /healthz, port: 8700}
            periodSeconds: 2
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: 8700}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: 8700}
            periodSeconds: 5
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 1Gi}
          volumeMounts: *mounts
      volumes:
        - {name: ray, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: shop-gateway
spec:
  selector: {app: shop, part: gateway}
  ports:
    - {name: tenure, port: 8700}
---
# Ray's traffic is not encrypted, and whoever has its token can run code. Keep others out.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shop
spec:
  podSelector:
    matchLabels: {app: shop}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: shop}
    - ports:
        - {port: 8700}
