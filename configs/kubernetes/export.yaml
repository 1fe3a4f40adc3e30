# A signed export each hour, from which a node with an empty disk can start during an outage.
# Only this job holds the signing key. Serve the volume over HTTPS, or mount it in the nodes, and
# name the file in their [bootstrap] section.
#
#   relay keygen --out signing.key
#   kubectl create secret generic relay-export --from-file=signing.key --from-file=api.key
#
# api.key is the key of a client with the role edge.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: relay-export
spec:
  schedule: "17 * * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      activeDeadlineSeconds: 300
      template:
        spec:
          restartPolicy: OnFailure
          enableServiceLinks: false
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            fsGroup: 10001
          containers:
            - name: export
              image: flag-relay:0.1.0
              args:
                - export
                - grpcs://relay:8015
                - --key=/etc/relay-export/signing.key
                - --api-key-file=/etc/relay-export/api.key
                - --ca-file=/etc/relay-tls/ca.crt
                - --out=/exports/eu.fgs
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: { drop: [ALL] }
              volumeMounts:
                - { name: keys, mountPath: /etc/relay-export }
                - { name: ca, mountPath: /etc/relay-tls }
                - { name: exports, mountPath: /exports }
          volumes:
            - { name: keys, secret: { secretName: relay-export } }
            - name: ca
              secret:
                secretName: relay-tls
                items: [{ key: ca.crt, path: ca.crt }]
            - { name: exports, persistentVolumeClaim: { claimName: relay-exports } }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: relay-exports
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 1Gi }
