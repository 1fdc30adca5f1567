name: release

on:
  push:
    tags: ["v*"]

permissions: {}

jobs:
  test:
    uses: ./.github/workflows/test.yml
    permissions:
      contents: read

  release:
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      attestations: write
      contents: write
      id-token: write
      packages: write
    env:
      ENVIRONMENT: ray-cuda
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Make room for three formats of CUDA
        run: sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /usr/share/swift
      - run: make release ENV="$ENVIRONMENT"

      - name: Push the image
        id: push
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          image="ghcr.io/${GITHUB_REPOSITORY,,}/$ENVIRONMENT:${GITHUB_REF_NAME//+/-}"
          pinned=$(make --silent push ENV="$ENVIRONMENT" IMAGE="$image")
          printf 'name=%s\ndigest=%s\n' "${pinned%@*}" "${pinned#*@}" >>"$GITHUB_OUTPUT"
      # A private repository may be unable to attest, and the image is pushed by now.
      - name: Attest the image
        id: attest-image
        continue-on-error: true
        uses: actions/attest-build-provenance@v3
        with:
          subject-name: ${{ steps.push.outputs.name }}
          subject-digest: ${{ steps.push.outputs.digest }}
          push-to-registry: true
      - name: List the attached files, and the whole of each that was split
        working-directory: dist/release
        run: |
          for manifest in *.tar.zst.json *.sif.json *.oci.tar.json; do
            echo "$(jq -r .sha256 "$manifest")  ${manifest%.json}"
          done | sort -u - SHA256SUMS >../subjects
      - name: Attest the files
        id: attest-files
        continue-on-error: true
        uses: actions/attest-build-provenance@v3
        with:
          subject-checksums: dist/subjects

      # `make release` has split whatever is over GitHub's 2 GiB a file.
      - name: Attach the files, and only then publish
        env:
          PINNED: ${{ steps.push.outputs.name }}@${{ steps.push.outputs.digest }}
          ATTESTED: ${{ steps.attest-image.outcome }} ${{ steps.attest-files.outcome }}
        run: |
          notes="Image: \`$PINNED\`"
          [ "$ATTESTED" = "success success" ] || notes+=$'\n\nThe provenance of this release could not be attested.'
          gh release view "$GITHUB_REF_NAME" >/dev/null 2>&1 ||
            gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes "$notes"
          gh release upload "$GITHUB_REF_NAME" --clobber dist/release/*
          gh release edit "$GITHUB_REF_NAME" --draft=false
