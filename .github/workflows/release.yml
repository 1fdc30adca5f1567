name: release

on:
  push:
    tags: ["v*"]

permissions: {}

env:
  ENVIRONMENT: ray-cuda
  GH_REPO: ${{ github.repository }}
  GH_TOKEN: ${{ github.token }}

jobs:
  test:
    uses: ./.github/workflows/test.yml
    permissions:
      contents: read

  # A runner has 14 GB of disk, which is enough for one format of CUDA.
  build:
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      max-parallel: 1 # the image comes last, so that it is pushed only if the others are built
      matrix:
        format: [pack, sif, oci]
    permissions:
      attestations: write
      contents: write
      id-token: write
      packages: write
    env:
      FORMAT: ${{ matrix.format }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make release ENV="$ENVIRONMENT" ARGS="--format $FORMAT"

      # `make release` has split whatever is over GitHub's 2 GiB a file.
      - name: Attach the artifact to a draft, and keep the files that describe it
        run: |
          mkdir "$FORMAT"
          mv dist/release/{*.json,*.lock,SHA256SUMS} "$FORMAT"
          gh release view "$GITHUB_REF_NAME" >/dev/null 2>&1 ||
            gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes ""
          gh release upload "$GITHUB_REF_NAME" --clobber dist/release/*
          rm -r dist/release

      - name: Push the image
        id: push
        if: matrix.format == 'oci'
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          image="ghcr.io/${GITHUB_REPOSITORY,,}/$ENVIRONMENT:${GITHUB_REF_NAME//+/-}"
          pinned=$(make --silent push ENV="$ENVIRONMENT" IMAGE="$image")
          printf 'name=%s\ndigest=%s\n' "${pinned%@*}" "${pinned#*@}" >>"$GITHUB_OUTPUT"
          echo "Image: \`$pinned\`" >oci/notes
      # A private repository may be unable to attest, and the image is pushed by now.
      - name: Attest the image
        id: attest
        if: matrix.format == 'oci'
        continue-on-error: true
        uses: actions/attest-build-provenance@v3
        with:
          subject-name: ${{ steps.push.outputs.name }}
          subject-digest: ${{ steps.push.outputs.digest }}
          push-to-registry: true
      - if: steps.attest.outcome == 'failure'
        run: printf '\nThe provenance of the image could not be attested.\n' >>oci/notes
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.format }}
          path: ${{ matrix.format }}
          overwrite: true

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      attestations: write
      contents: write
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
      - name: Join the lists of files
        run: |
          mkdir joined
          sbom=$ENVIRONMENT.cdx.json
          cp pack/*.zst.json sif/*.sif.json oci/*.tar.json oci/*.lock joined
          files=.metadata.component.components
          jq --slurp ".[0]$files = map(${files}[]) | .[0]" {pack,sif,oci}/"$sbom" >"joined/$sbom"
          cd joined
          { grep -hv "  $sbom$" ../{pack,sif,oci}/SHA256SUMS; sha256sum "$sbom"; } | sort -uk2 >SHA256SUMS
          # A file that was split is attested as a whole too.
          jq -r "${files}[] | .hashes[0].content + \"  \" + .name" "$sbom" | sort -u - SHA256SUMS >../subjects
      - name: Attest the files
        id: attest
        continue-on-error: true
        uses: actions/attest-build-provenance@v3
        with:
          subject-checksums: subjects
      - if: steps.attest.outcome == 'failure'
        run: printf '\nThe provenance of the files could not be attested.\n' >>oci/notes
      - name: Attach the lists, and only then publish
        run: |
          gh release upload "$GITHUB_REF_NAME" --clobber joined/*
          gh release edit "$GITHUB_REF_NAME" --notes-file oci/notes --draft=false
