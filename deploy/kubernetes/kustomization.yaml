# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [interactive.yaml, batch.yaml]
images:
  - name: specserve  # build it from deploy/Dockerfile.cpu, and name your registry's copy here
    newName: specserve
    newTag: 0.1.0
