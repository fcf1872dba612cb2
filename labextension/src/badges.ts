import { Cell, CodeCell } from '@jupyterlab/cells';
import { PanelLayout } from '@lumino/widgets';

import '../style/cells.css';
import { CellView } from './cellview';
import { Link } from './link';
import { isFinished, Run } from './schema';
import { hasStatusLine } from './statuslines';

const BADGED = 'gpucells-badged';

/** Badges between a cell's source and its output, for its runs or its wait. They are no part of the document. */
export class Badges {
  private readonly shown = new Map<Cell, CellView>();
  private readonly awaited = new WeakSet<Cell>();

  constructor(private readonly link: Link) {
    link.changed.connect(this.update, this);
    link.panel.model?.cells.changed.connect(this.update, this); // a moved cell is a new widget
  }

  private update(): void {
    if (this.link.panel.isDisposed) {
      return;
    }
    for (const cell of this.shown.keys()) {
      if (cell.isDisposed) {
        this.remove(cell);
      }
    }
    const byCell = this.runsByCell();
    for (const cell of this.link.panel.content.widgets) {
      const runs = byCell.get(cell.model.id) ?? [];
      // Only beside the line that says so, which a brief wait does not get.
      const waiting = this.link.waiting.find(each => each.cell === cell.model.id && hasStatusLine(cell.model));
      if (!(cell instanceof CodeCell) || !(runs.length || waiting)) {
        this.remove(cell);
      } else if (cell.isPlaceholder()) {
        this.updateOnceRendered(cell);
      } else {
        (this.shown.get(cell) ?? this.add(cell)).display(runs, waiting);
        cell.toggleClass(BADGED, runs.length > 0);
      }
    }
  }

  /** Every unfinished run, and the last of those that the cell submitted when it last ran. */
  private runsByCell(): Map<string | null, Run[]> {
    const byCell = new Map<string | null, Run[]>();
    for (const run of [...this.link.runs.values()].sort((one, other) => other.number - one.number)) {
      const later = byCell.get(run.cell);
      if (!isFinished(run) || (run.current && !later)) {
        byCell.set(run.cell, [run, ...(later ?? [])]);
      }
    }
    return byCell;
  }

  /** A cell that has not been on screen yet has no layout to hold a badge. */
  private updateOnceRendered(cell: Cell): void {
    if (!this.awaited.has(cell)) {
      this.awaited.add(cell);
      void cell.ready.then(() => this.update());
    }
  }

  private add(cell: CodeCell): CellView {
    const view = new CellView(this.link);
    const layout = cell.layout as PanelLayout;
    const input = layout.widgets.findIndex(each => each.hasClass('jp-Cell-inputWrapper'));
    layout.insertWidget(input + 1, view);
    this.shown.set(cell, view);
    return view;
  }

  private remove(cell: Cell): void {
    this.shown.get(cell)?.dispose();
    if (this.shown.delete(cell)) {
      cell.removeClass(BADGED);
    }
  }
}
