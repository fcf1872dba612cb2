import { Cell, CodeCell } from '@jupyterlab/cells';
import { PanelLayout, Widget } from '@lumino/widgets';

import { Link } from './link';
import { RunView } from './runview';
import { isFinished, Run } from './schema';

const BADGED = 'gpucells-badged';

/** A badge between each task cell's source and its output. Badges are no part of the document. */
export class Badges {
  private readonly shown = new Map<Cell, { view: RunView; widget: Widget }>();
  private readonly awaited = new WeakSet<Cell>();

  constructor(private readonly link: Link) {
    link.changed.connect(this.update, this);
    link.panel.model?.cells.changed.connect(this.update, this); // a moved cell is a new widget
  }

  private update(): void {
    if (this.link.panel.isDisposed) {
      return;
    }
    const newest = new Map<string | null, Run>();
    for (const run of this.link.runs.values()) {
      if ((run.current || !isFinished(run)) && run.number > (newest.get(run.cell)?.number ?? -1)) {
        newest.set(run.cell, run);
      }
    }
    for (const [cell, { widget }] of this.shown) {
      if (cell.isDisposed || !newest.has(cell.model.id)) {
        widget.dispose();
        cell.removeClass(BADGED);
        this.shown.delete(cell);
      }
    }
    for (const cell of this.link.panel.content.widgets) {
      const run = newest.get(cell.model.id);
      if (run && cell instanceof CodeCell) {
        if (cell.isPlaceholder()) {
          this.updateOnceRendered(cell);
        } else {
          (this.shown.get(cell)?.view ?? this.add(cell)).show(run);
        }
      }
    }
  }

  /** A cell that has not been on screen yet has no layout to hold a badge. */
  private updateOnceRendered(cell: Cell): void {
    if (!this.awaited.has(cell)) {
      this.awaited.add(cell);
      void cell.ready.then(() => this.update());
    }
  }

  private add(cell: CodeCell): RunView {
    const view = new RunView(this.link, 'badge');
    const widget = new Widget({ node: view.node });
    const layout = cell.layout as PanelLayout;
    const input = layout.widgets.findIndex(each => each.hasClass('jp-Cell-inputWrapper'));
    layout.insertWidget(input + 1, widget);
    cell.addClass(BADGED);
    this.shown.set(cell, { view, widget });
    return view;
  }
}
