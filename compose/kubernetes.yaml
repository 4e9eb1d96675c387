# A broker, and a worker per GPU. See docs/deployment.md.
# Push the images and name them below, make the secret, and apply:
#   kubectl create secret generic grainflow --from-file=token=secrets/token
#   kubectl apply -f kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: grainflow-broker
  labels: {app.kubernetes.io/name: grainflow, app.kubernetes.io/component: broker}
spec:
  selector: {app.kubernetes.io/name: grainflow, app.kubernetes.io/component: broker}
  # Clients wait only 10 s for a broker that restarts, which leaves no time for a probe.
  publishNotReadyAddresses: true
  ports:
    - {name: grainflow, port: 7555, targetPort: grainflow}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: grainflow-broker
  labels: {app.kubernetes.io/name: grainflow, app.kubernetes.io/component: broker}
spec:
  # Never two at once, which would split the workers between them.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: grainflow, app.kubernetes.io/component: broker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: grainflow, app.kubernetes.io/component: broker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # they would set variables that begin with GRAINFLOW_
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: broker
          image: registry.example.com/grainflow:broker
          args: [broker]
          env:
            - {name: GRAINFLOW_TOKEN_FILE, value: /etc/grainflow/token}
            - {name: GRAINFLOW_HTTP, value: "0.0.0.0:7556"}
          ports:
            - {name: grainflow, containerPort: 7555}
            - {name: http, containerPort: 7556}  # not in the Service, which may be made public
          resources:
            requests: {cpu: "1", memory: 1Gi}
          readinessProbe:
            exec: {command: [python, /opt/grainflow/healthcheck.py]}
            periodSeconds: 15
            timeoutSeconds: 15
          livenessProbe:
            exec: {command: [python, /opt/grainflow/healthcheck.py]}
            periodSeconds: 30
            timeoutSeconds: 15
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /etc/grainflow, readOnly: true}
      volumes:
        - name: token
          secret: {secretName: grainflow, defaultMode: 288}  # 0440
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: grainflow-worker
  labels: {app.kubernetes.io/name: grainflow, app.kubernetes.io/component: worker}
spec:
  replicas: 2
  # An update frees a GPU before it asks for one, since a cluster may have none to spare.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: grainflow, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: grainflow, app.kubernetes.io/component: worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60  # to finish the grains that have started
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: registry.example.com/grainflow:cuda
          args: [worker]
          env:
            - {name: GRAINFLOW_ADDRESS, value: grainflow-broker}
            - {name: GRAINFLOW_TOKEN_FILE, value: /etc/grainflow/token}
          resources:
            # Each of a GPU's four lanes can keep a core busy, but a request for 4 would not fit a node of 4 cores.
            requests: {cpu: "3", memory: 4Gi}
            limits: {nvidia.com/gpu: "1"}
          # No liveness probe: a worker outlasts its broker, and the supervisor restarts its processes.
          readinessProbe:
            exec: {command: [python, /opt/grainflow/healthcheck.py]}
            periodSeconds: 15
            timeoutSeconds: 15
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /etc/grainflow, readOnly: true}
            - {name: home, mountPath: /home/grainflow}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: token
          secret: {secretName: grainflow, defaultMode: 288}
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        # NCCL and PyTorch's data loaders need more shared memory than the default 64 MB.
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
