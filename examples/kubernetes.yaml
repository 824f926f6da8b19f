# Four ranks as an indexed Job. Give it an image that has Plait, and then:
#
#   kubectl create secret generic train --from-literal=token=$(openssl rand -hex 16)
#   kubectl apply -f examples/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None # Headless, so that each pod has a name: train-0.train and so on.
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 0 # For a program whose ranks can rejoin, see docs/growing.md.
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: rank
          image: your-image-with-plait
          command: [plait, bench, all_reduce]
          env:
            - name: WORLD_SIZE # Kubernetes tells a pod its index, but not how many there are.
              value: "4"
            - name: PLAIT_TOKEN
              valueFrom:
                secretKeyRef: {name: train, key: token}
