"""The dashboard's stylesheet. Colours come from JupyterLab's theme, then VS Code's, then plain defaults."""

STYLESHEET = """
.gc-dash {
  --gc-paper: var(--jp-layout-color0, var(--vscode-editor-background, #fff));
  --gc-ink: var(--jp-ui-font-color1, var(--vscode-foreground, #212121));
  --gc-muted: var(--jp-ui-font-color2, var(--vscode-descriptionForeground, #666));
  --gc-blue: var(--jp-brand-color1, var(--vscode-charts-blue, #1976d2));
  --gc-green: var(--jp-success-color1, var(--vscode-charts-green, #388e3c));
  --gc-amber: var(--jp-warn-color1, var(--vscode-charts-yellow, #f57c00));
  --gc-red: var(--jp-error-color1, var(--vscode-charts-red, #d32f2f));
  --gc-code: var(--jp-code-font-family, var(--vscode-editor-font-family, monospace));
  --gc-faint: color-mix(in srgb, var(--gc-ink) 6%, var(--gc-paper));
  --gc-rule: color-mix(in srgb, var(--gc-ink) 14%, var(--gc-paper));
  --gc-grey: color-mix(in srgb, var(--gc-ink) 45%, var(--gc-paper));
  container: gc-dash / inline-size; width: 100%; max-width: 1000px; min-width: 280px;
  padding: 0 16px 12px; box-sizing: border-box; overflow-wrap: anywhere;
  color: var(--gc-ink); background: var(--gc-paper); border: 1px solid var(--gc-rule); border-radius: 6px;
  font: 12px/18px var(--jp-ui-font-family, var(--vscode-font-family, system-ui, sans-serif));
  font-variant-numeric: tabular-nums;
}
.gc-dash * { box-sizing: border-box; }
.gc-dash .widget-html, .gc-dash .widget-html > .widget-html-content {
  margin: 0; min-width: 0; font: inherit; color: inherit;
}
.gc-dash b, .gc-name { font-weight: 600; }
.gc-dash i { font-style: normal; }
.gc-muted, .gc-note { color: var(--gc-muted); }
.gc-code { font-family: var(--gc-code); color: var(--gc-ink); }
.gc-clip { display: block; min-width: 0; overflow: hidden; text-overflow: ellipsis; white-space: nowrap; }
.gc-dash :is(.gc-title, .gc-slice, .gc-variable) .gc-clip, .gc-clip.gc-note { white-space: normal; }
.gc-number { text-align: right; white-space: nowrap; }
.gc-heading {
  display: flex; flex-wrap: wrap; justify-content: space-between; margin: 14px 0 6px; color: var(--gc-muted);
}
.gc-heading b { font-size: 10.5px; letter-spacing: .06em; text-transform: uppercase; }
.gc-keys { display: flex; flex-wrap: wrap; gap: 0 14px; }
.gc-key { display: inline-flex; align-items: center; gap: 5px; white-space: nowrap; color: var(--gc-muted); }
.gc-swatch { flex: none; width: 14px; height: 11px; border-radius: 2px; }

.gc-tasks { background: var(--gc-blue); }
.gc-variables {
  background: repeating-linear-gradient(135deg, #fff5 0 1.5px, #0000 1.5px 5px), var(--gc-green);
}
.gc-cache {
  background: radial-gradient(var(--gc-amber) 1px, #0000 1.3px) 0 0 / 4px 4px,
    color-mix(in srgb, var(--gc-amber) 25%, var(--gc-paper));
}
.gc-other { background: repeating-linear-gradient(90deg, var(--gc-grey) 0 2px, var(--gc-rule) 2px 4px); }
.gc-reserved { border: 1px dashed var(--gc-blue); background: color-mix(in srgb, var(--gc-blue) 8%, #0000); }
.gc-dash .gc-unknown { background: repeating-linear-gradient(45deg, var(--gc-rule) 0 1px, #0000 1px 6px); }

.gc-device { display: grid; grid-template-columns: minmax(0, 1fr) 132px; gap: 16px; margin-bottom: 10px; }
.gc-title { display: flex; flex-wrap: wrap; gap: 0 8px; }
.gc-figures { margin-left: auto; }
.gc-bar {
  display: flex; height: 16px; margin: 3px 0 4px; border-radius: 3px; overflow: hidden;
  background: var(--gc-faint);
}
.gc-bar > i { min-width: 2px; }
.gc-bar > i:not(:last-child) { border-right: 1px solid var(--gc-paper); }
.gc-bar > span { margin: auto; font-size: 10.5px; line-height: 1; color: var(--gc-muted); }
.gc-rest { flex: 1; }
.gc-legend { display: flex; flex-wrap: wrap; }
.gc-size { min-width: 72px; color: var(--gc-ink); }
.gc-history { text-align: right; color: var(--gc-muted); }
.gc-history svg {
  display: block; width: 100%; height: 35px; margin: 2px 0 4px; border-radius: 3px;
  background: var(--gc-faint);
}
.gc-area { fill: var(--gc-blue); opacity: .2; }
.gc-level { fill: none; stroke: var(--gc-blue); stroke-width: 1.3; vector-effect: non-scaling-stroke; }
.gc-mig { margin-bottom: 10px; }
.gc-slices { display: flex; flex-wrap: wrap; gap: 4px; margin-top: 3px; }
.gc-slice { min-width: 104px; border: 1px solid var(--gc-grey); border-radius: 4px; }
.gc-slice > div { margin: 4px 7px; }
.gc-slice .gc-bar { height: 11px; margin: 2px 0; }
.gc-unreachable, .gc-spare { border-style: dashed; color: var(--gc-muted); }
.gc-spare { display: grid; place-content: center; text-align: center; border-color: var(--gc-rule); }
.gc-spare > div { margin: 0; }

.gc-task {
  display: grid; grid-template-columns: 160px 80px 120px 72px 60px minmax(0, 1fr); column-gap: 8px;
  padding: 3px 0 2px; border-bottom: 1px solid var(--gc-faint);
}
.gc-remark { padding-left: 14px; }
.gc-columns { padding: 0; color: var(--gc-muted); border-color: var(--gc-rule); }
.gc-symbol { display: inline-block; width: 16px; color: var(--gc-state); }
.gc-is-queued, .gc-is-cancelled, .gc-is-skipped { --gc-state: var(--gc-grey); }
.gc-is-running, .gc-is-waiting, .gc-is-stopping { --gc-state: var(--gc-blue); }
.gc-is-done { --gc-state: var(--gc-green); }
.gc-is-failed { --gc-state: var(--gc-red); }
.gc-dash .gc-row { position: relative; }
.gc-dash .gc-row > .widget-html { flex: 1; }
.gc-row .gc-task { padding-right: 70px; }
.gc-dash .gc-row > button {
  position: absolute; top: 2px; right: 0; width: 62px; height: 19px; margin: 0; padding: 0;
  font: inherit; font-size: 11px; line-height: 17px; color: var(--gc-ink); background: none;
  border: 1px solid var(--gc-rule); border-radius: 3px;
}
.gc-dash .gc-row > button:hover:enabled { border-color: var(--gc-red); box-shadow: none; }

.gc-stream { display: grid; grid-template-columns: 160px minmax(0, 1fr); gap: 8px; margin-top: 3px; }
.gc-track, .gc-axis { position: relative; height: 18px; }
.gc-track { border-radius: 3px; background: color-mix(in srgb, var(--gc-ink) 3%, var(--gc-paper)); }
.gc-span { position: absolute; height: 18px; min-width: 2px; border-radius: 3px; overflow: hidden; }
.gc-label { display: flex; gap: 4px; margin: 0 3px 0 9px; font-size: 11px; line-height: 16px; }
.gc-span { container-type: inline-size; }
@container (max-width: 36px) { .gc-label { display: none; } }
.gc-caption { pointer-events: none; padding-top: 1px; }
.gc-run {
  --gc-tint: var(--gc-state, var(--gc-blue));
  border: 1px solid var(--gc-tint); background: color-mix(in srgb, var(--gc-tint) 28%, var(--gc-paper));
}
.gc-wait {
  border: 1px dashed var(--gc-grey);
  background: repeating-linear-gradient(135deg, var(--gc-rule) 0 1px, var(--gc-paper) 1px 5px);
}
.gc-copy { width: 8px; height: 8px; transform: rotate(45deg); background: var(--gc-ink); }
.gc-track .gc-copy { position: absolute; top: 5px; margin-left: -4px; outline: 1px solid var(--gc-paper); }
.gc-tick {
  position: absolute; padding-left: 4px; border-left: 1px solid var(--gc-rule); white-space: nowrap;
  font-size: 10.5px; line-height: 14px; color: var(--gc-muted);
}

.gc-dash .gc-pair { flex-wrap: wrap; column-gap: 28px; }
.gc-dash .gc-pair > :first-child { flex: 3 1 auto; }
.gc-dash .gc-pair > :last-child { flex: 1 1 290px; }
.gc-graph { overflow: auto; max-height: 320px; }
.gc-graph svg { display: block; max-width: none; }
.gc-graph text { font: 11px var(--gc-code); fill: var(--gc-ink); }
.gc-edge text { text-anchor: middle; fill: var(--gc-muted); }
.gc-line { fill: none; stroke: var(--gc-grey); }
.gc-arrow { fill: var(--gc-grey); }
.gc-node rect { stroke: var(--gc-state); fill: color-mix(in srgb, var(--gc-state) 12%, var(--gc-paper)); }
.gc-node.gc-is-queued rect { stroke-dasharray: 3 2; fill: var(--gc-paper); }
.gc-variable {
  display: grid; grid-template-columns: minmax(0, 3fr) 104px 1fr 60px; gap: 8px; align-items: center;
  min-height: 20px;
}
.gc-gauge > i { display: block; height: 8px; min-width: 2px; border-radius: 2px; }

@container gc-dash (max-width: 860px) {
  .gc-dash .gc-task { grid-template-columns: minmax(0, 1fr) 80px 112px 72px 60px; padding-right: 70px; }
  .gc-slice { min-width: 140px; }
  .gc-remark { grid-column: 1 / -1; margin-right: -70px; }
  .gc-remark:empty, .gc-columns .gc-remark { display: none; }
}
@container gc-dash (max-width: 600px) {
  .gc-dash .gc-task { grid-template-columns: 80px minmax(0, 1fr) 72px 60px; padding-right: 0; }
  .gc-task > :first-child { grid-column: 1 / -1; padding-right: 70px; }
  .gc-columns > :first-child { display: none; }
  .gc-remark { margin: 0; padding: 0; }
  .gc-stream { grid-template-columns: 112px minmax(0, 1fr); }
  .gc-tick:nth-child(even) { display: none; }
}
@container gc-dash (max-width: 440px) {
  .gc-device { grid-template-columns: minmax(0, 1fr) 72px; }
  .gc-figures { margin: 0; }
  .gc-size { min-width: 0; margin-right: 10px; }
  .gc-dash .gc-task { display: flex; flex-wrap: wrap; column-gap: 12px; }
  .gc-task > :first-child, .gc-remark { width: 100%; }
  .gc-dash .gc-columns { display: none; }
}
"""
