# kubectl apply -f deploy/kubernetes.yaml, once `image` names your registry's copy.
# For CPUs, use the cpu image and remove the GPU limit.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rankscope
spec:
  replicas: 1
  strategy:
    type: Recreate # the GPU and the volume serve one pod at a time
  selector:
    matchLabels: { app: rankscope }
  template:
    metadata:
      labels: { app: rankscope }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      # A link to the Service would set RANKSCOPE_PORT to a URL, and that is the variable of --port.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 120 # requests drain, and a recording profile is written
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: rankscope
          image: rankscope:cuda
          args: [serve, HuggingFaceTB/SmolLM2-135M-Instruct, --tensor-parallel-size, "1"]
          envFrom:
            - secretRef: { name: rankscope, optional: true } # HF_TOKEN, VLLM_API_KEY
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: "2", memory: 4Gi }
            limits: { nvidia.com/gpu: 1 }
          startupProbe: # half an hour to download and load the model
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe: # fails while ranks restart
            httpGet: { path: /health, port: http }
            periodSeconds: 5
          livenessProbe: # passes while ranks restart, so that the front keeps its requests
            httpGet: { path: /live, port: http }
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: state, mountPath: /var/lib/rankscope }
            - { name: scratch, mountPath: /tmp }
            - { name: nccl, mountPath: /dev/shm }
      volumes:
        - { name: state, persistentVolumeClaim: { claimName: rankscope } }
        - { name: scratch, emptyDir: {} }
        - { name: nccl, emptyDir: { medium: Memory, sizeLimit: 8Gi } }
---
apiVersion: v1
kind: Service
metadata:
  name: rankscope
spec:
  selector: { app: rankscope }
  ports:
    - { name: http, port: 8000, targetPort: http }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rankscope # models and profiles
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 50Gi }
