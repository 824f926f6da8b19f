# Two parameter servers, which Kubernetes starts again if they die, and two trainers. Give it an
# image that has Plait and recommender.py, and a claim "checkpoints" that is ReadWriteMany. Then:
#
#   kubectl create secret generic train --from-literal=token=$(openssl rand -hex 16)
#   kubectl apply -f examples/kubernetes_tables.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: cluster
data:
  cluster.json: '{"ps": ["ps-0.ps:2222", "ps-1.ps:2222"]}'
---
apiVersion: v1
kind: Service
metadata:
  name: ps
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: ps}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ps
spec:
  serviceName: ps
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: ps}
  template:
    metadata:
      labels: {app: ps}
    spec:
      containers:
        - name: server
          image: your-image-with-plait
          command: [plait, worker, --job=ps, --task=$(TASK), --cluster=/cluster/cluster.json]
          args: ["--listen=0.0.0.0:2222", --data-dir=/checkpoints]
          env:
            - name: TASK
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - name: PLAIT_TOKEN
              valueFrom:
                secretKeyRef: {name: train, key: token}
          volumeMounts:
            - {name: cluster, mountPath: /cluster}
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - {name: cluster, configMap: {name: cluster}}
        - {name: checkpoints, persistentVolumeClaim: {claimName: checkpoints}}
---
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: trainer
          image: your-image-with-plait
          command: [python, recommender.py, --cluster=/cluster/cluster.json]
          env:
            - name: RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
            - {name: WORLD_SIZE, value: "2"}
            - {name: MASTER_ADDR, value: train-0.train}
            - {name: MASTER_PORT, value: "29500"}
            - name: PLAIT_TOKEN
              valueFrom:
                secretKeyRef: {name: train, key: token}
          volumeMounts:
            - {name: cluster, mountPath: /cluster}
      volumes:
        - {name: cluster, configMap: {name: cluster}}
