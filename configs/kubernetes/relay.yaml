# A region's pair of relays. Build the image from configs/Dockerfile, then make these:
#
#   kubectl create secret generic relay-keys --from-file=upstream --from-file=replica
#   kubectl create secret generic relay-tls --from-file=tls.crt --from-file=tls.key --from-file=ca.crt
#
# The certificate must name relay and relay-peers, and ca.crt is its CA.
apiVersion: v1
kind: ConfigMap
metadata:
  name: relay
data:
  relay.toml: |
    listen = "0.0.0.0"
    state_dir = "/var/lib/relay/state"
    log_format = "json"
    max_stream_secs = 3600

    [[sources]]
    uri = "grpcs://flags.example.com:8015"
    client_id = "eu"
    client_secret_file = "/etc/relay-keys/upstream"

    [tls]
    cert_file = "/etc/relay-tls/tls.crt"
    key_file = "/etc/relay-tls/tls.key"

    [overrides]
    peers = ["grpcs://relay-peers:8015"]
    client_secret_file = "/etc/relay-keys/replica"
    ca_file = "/etc/relay-tls/ca.crt"

    # Put in the hashes from `relay client new`. Edits here apply with no restart.
    [[clients]]
    id = "replica"
    role = "operator"
    key_sha256 = "2222222222222222222222222222222222222222222222222222222222222222"

    [[clients]]
    id = "on-call"
    role = "operator"
    key_sha256 = "3333333333333333333333333333333333333333333333333333333333333333"
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: relay
spec:
  replicas: 2
  serviceName: relay-peers
  podManagementPolicy: Parallel # Neither replica needs the other in order to start.
  selector:
    matchLabels: { app: relay }
  template:
    metadata:
      labels: { app: relay }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: topology.kubernetes.io/zone
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: relay }
      containers:
        - name: relay
          image: flag-relay:0.1.0
          env:
            - name: RELAY_CONFIG # For `serve`, and for commands run with kubectl exec.
              value: /etc/relay/relay.toml
            - name: RELAY_NAME
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
          ports:
            - { name: relay, containerPort: 8015 }
          # Readiness follows the flags, so a backend outage takes no replica out of service.
          readinessProbe:
            httpGet: { path: /readyz, port: relay, scheme: HTTPS }
            periodSeconds: 2
            timeoutSeconds: 5  # A probe queues behind any crowd that is connecting.
          livenessProbe:
            httpGet: { path: /healthz, port: relay, scheme: HTTPS }
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts: # No subPath: such mounts never update.
            - { name: settings, mountPath: /etc/relay }
            - { name: keys, mountPath: /etc/relay-keys }
            - { name: tls, mountPath: /etc/relay-tls }
            - { name: state, mountPath: /var/lib/relay }
      volumes:
        - { name: settings, configMap: { name: relay } }
        - { name: keys, secret: { secretName: relay-keys } }
        - { name: tls, secret: { secretName: relay-tls } }
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 1Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: relay
spec:
  selector: { app: relay }
  ports:
    - { name: relay, port: 8015, targetPort: relay }
---
# The replicas find each other here, also before they are ready.
apiVersion: v1
kind: Service
metadata:
  name: relay-peers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: relay }
  ports:
    - { name: relay, port: 8015, targetPort: relay }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: relay
spec:
  minAvailable: 1
  selector:
    matchLabels: { app: relay }
