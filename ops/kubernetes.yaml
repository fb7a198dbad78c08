# Tenure as a sidecar of your application, on SQLite. It needs Kubernetes 1.29 or later, and the
# secrets tenure-tokens and tenure-tls. See docs/how-to/hosting/deploy.md.
apiVersion: v1
kind: Service
metadata:
  name: shop
spec:
  clusterIP: None
  publishNotReadyAddresses: true # A host that is not ready is the one whose metrics are wanted.
  selector: {app: shop}
  ports:
    - {name: tenure, port: 8700}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: shop
spec:
  serviceName: shop
  replicas: 1 # Each replica has a home of its own. To share sessions, use PostgreSQL.
  selector:
    matchLabels: {app: shop}
  template:
    metadata:
      labels: {app: shop}
    spec:
      # A service named tenure would set TENURE_PORT, and an unknown setting stops the start.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 70 # The application's stop, and then shutdown_timeout.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: tenure
          restartPolicy: Always # A sidecar: it starts before the application, and stops after it.
          image: shop-agent:1.0 # Built FROM ops/Containerfile, with the agent in /app.
          args: [serve, "app:agent", --workers, "2"]
          env:
            - {name: TENURE_SOCKET, value: /run/tenure/socket}
            - {name: TENURE_TLS_CERT, value: /etc/tenure/tls.crt}
            - {name: TENURE_TLS_KEY, value: /etc/tenure/tls.key}
            - {name: TENURE_ALLOWED_HOSTS, value: "shop,shop-0.shop"}
            - name: TENURE_TOKENS
              valueFrom:
                secretKeyRef: {name: tenure-tokens, key: tokens}
          ports:
            - {name: tenure, containerPort: 8700}
          startupProbe:
            httpGet: {path: /healthz, port: 8700, scheme: HTTPS}
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: 8700, scheme: HTTPS}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: 8700, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 3
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 2Gi} # A reload briefly doubles the workers.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: socket, mountPath: /run/tenure}
            - {name: tls, mountPath: /etc/tenure, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      containers:
        - name: shop
          image: shop:1.0 # It speaks JSON-RPC on /run/tenure/socket, as the same user.
          volumeMounts:
            - {name: socket, mountPath: /run/tenure}
      volumes:
        - {name: socket, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - name: tls
          secret: {secretName: tenure-tls, defaultMode: 288} # 0440
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOncePod]
        resources:
          requests: {storage: 10Gi}
